//! The bank's guarantee, tested with the published `testing` helpers.

use std::process::Command;

use retry_runtime::{Policy, Verdict, testing};
use sqlx::PgPool;

use crate::Bank;
use crate::accounts::Transfer;

const TRANSFER: Transfer = Transfer { from: 1, to: 2, cents: 100 };

#[sqlx::test(migrations = "bank/migrations")]
#[ignore = "it needs DATABASE_URL, which `database_tests_pass` sets"]
async fn transfer_moves_money_once_after_each_kind_of_failure(pool: PgPool) {
    let bank = Bank::open(Policy::new(), pool, None).await.unwrap();
    let receipts = [
        testing::lose_commit_reply(bank.transfer("a", TRANSFER)).await,
        testing::lose_commit(bank.transfer("b", TRANSFER)).await,
        testing::fail_attempts(2, Verdict::CONFLICT, bank.transfer("c", TRANSFER)).await,
        bank.transfer("a", TRANSFER).await,
    ];
    // The attempt that was rolled back took the ID 2.
    assert_eq!(receipts.map(Result::unwrap), [1, 3, 4, 1]);
    assert_eq!((bank.balance(1).await.unwrap(), bank.balance(2).await.unwrap()), (700, 1300));
}

#[test]
fn database_tests_pass() {
    let server = testbed::Postgres::start();
    let output =
        Command::new(std::env::current_exe().unwrap()).arg("--ignored").env("DATABASE_URL", server.url()).output();
    let report = String::from_utf8(output.unwrap().stdout).unwrap();
    assert!(report.contains("1 passed; 0 failed"), "{report}");
}
