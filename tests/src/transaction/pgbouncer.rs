use testbed::{Fault, PgBouncer, Proxy};

use super::{CREATE_DEPOSITS, DEPOSIT, Driver};
use crate::conformance::cuts::{DISCONNECT_FAULTS, SELECT_DEPOSIT_IDS, inject_fault_at_each_message};
use crate::support::FAST_RETRY;
use crate::support::database::{Database, deadpool};

#[tokio::test]
async fn disconnect_on_either_side_of_pgbouncer_commits_once() {
    let db = Database::new(CREATE_DEPOSITS);
    let pooler = PgBouncer::start(db.proxy.port(), &db.name, &["server_login_retry = 0"]);
    let front = Proxy::to(pooler.port());
    let url = db.url_at("postgres", front.port());
    assert_eq!(
        inject_fault_at_each_message(
            &front,
            DISCONNECT_FAULTS,
            async || Driver::of(deadpool(&url, 1)),
            || db.sql(SELECT_DEPOSIT_IDS)
        )
        .await,
        0
    );

    db.sql("TRUNCATE deposits");
    for driver in Driver::pools(&url) {
        for (proxy, fault) in [(&front, Fault::CutAfter), (&db.proxy, Fault::CutAfter), (&db.proxy, Fault::CutBefore)] {
            let before = proxy.faults();
            proxy.once("COMMIT", fault);
            driver.run(FAST_RETRY, DEPOSIT).await.unwrap();
            assert_eq!(proxy.faults(), before + 1);
        }
    }
    assert_eq!(db.count("deposits"), 6);
}
