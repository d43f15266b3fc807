//! Keeps a `LISTEN` alive across restarts of the server.
//!
//! ```text
//! DATABASE_URL=postgres://postgres@localhost cargo run --bin listen
//! psql -c "NOTIFY jobs, 'hello'"
//! ```

use retry_runtime::classifiers::pg;
use retry_runtime::{PgSession, Reconnecting};
use tokio_postgres::NoTls;

async fn open_connection(url: String) -> Result<PgSession, tokio_postgres::Error> {
    let session = PgSession::new(tokio_postgres::connect(&url, NoTls).await?);
    session.batch_execute("LISTEN jobs").await?;
    Ok(session)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = std::env::var("DATABASE_URL")?;
    let listener = Reconnecting::connect(pg, move || open_connection(url.clone())).await?;
    listener.on_disconnect(|error| println!("disconnected: {error}"));
    loop {
        let session = listener.get().await?;
        // Notifications sent during an outage are lost, so a real worker would query for missed jobs here.
        println!("listening");
        while let Some(job) = session.notification().await {
            println!("job: {}", job.payload());
        }
    }
}
