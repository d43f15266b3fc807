//! The README and the manual, so that their examples are compiled.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {$(
        #[doc = include_str!(concat!("../../", $path))]
        mod $name {}
    )*};
}

pages! {
    readme: "README.md",
    adapters: "docs/adapters.md",
    classifiers: "docs/classifiers.md",
    drivers: "docs/drivers.md",
    getting_started: "docs/getting-started.md",
    http: "docs/http.md",
    ledger: "docs/ledger.md",
    migrating: "docs/migrating.md",
    operations: "docs/operations.md",
    options: "docs/options.md",
    outages: "docs/outages.md",
    outbox: "docs/outbox.md",
    pool: "docs/pool.md",
    production: "docs/production.md",
    reconnecting: "docs/reconnecting.md",
    testing: "docs/testing.md",
    transactions: "docs/transactions.md",
    write_safety: "docs/write-safety.md",
}
