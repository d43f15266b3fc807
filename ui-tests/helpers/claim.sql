-- Claims the oldest unclaimed build.
WITH next AS (SELECT id FROM builds WHERE NOT taken ORDER BY id LIMIT 1 FOR UPDATE)
UPDATE builds SET taken = true FROM next WHERE builds.id = next.id
