CREATE TABLE accounts (id bigint PRIMARY KEY, cents bigint NOT NULL);
INSERT INTO accounts VALUES (1, 1000), (2, 1000);

CREATE SEQUENCE receipt_ids;

CREATE TABLE payouts (id bigserial PRIMARY KEY, status text NOT NULL DEFAULT 'reserved');
