//! Conformance tests of what each result claims: `Ok` that the work committed once, and a plain error that none of it did.

use retry_runtime::Policy;

use super::servers::Server;
use super::suite::{Connect, count_deposits, set_up};
use crate::support::drivers::{CREATE_DEPOSITS, DEPOSIT, find_commit_unknown};

pub async fn body_that_ends_its_transaction_gives_commit_unknown<S: Server>(connect: impl Connect) {
    let (db, driver) = set_up::<S>(CREATE_DEPOSITS, 1, connect).await;
    let ledger = driver.with_ledger().await;
    for (driver, has_ledger) in [(&driver, false)].into_iter().chain(ledger.iter().map(|ledger| (ledger, true))) {
        let committing = S::COMMITTING_STATEMENTS.iter().map(|statements| (*statements, 1));
        for (statements, expected_count) in committing.chain([(&["ROLLBACK", "BEGIN"][..], 0)]) {
            for ending in ["SELECT 1", "nonsense", S::CONFLICT] {
                // A body that only rolled back and then failed has committed nothing, so either error is right.
                if expected_count == 0 && ending != "SELECT 1" {
                    continue;
                }
                let body = [DEPOSIT, statements, &[ending]].concat();
                let result = driver.run(Policy::new(), &body).await;
                let context = format!("{body:?}, ledger: {has_ledger}: {result:?}");
                assert!(
                    find_commit_unknown(&result).is_some_and(|error| error.why().contains("part of the work")),
                    "{context}"
                );
                assert_eq!(count_deposits(&db), expected_count, "{context}");

                driver.run(Policy::new(), &["DELETE FROM deposits"]).await.unwrap();
                assert_eq!(count_deposits(&db), 0, "{context}");
            }
        }
    }
}
