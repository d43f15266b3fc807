mod brokers;
mod rejections;
mod simulated;

use std::sync::{Arc, Mutex};

use retry_runtime::{Connection, Reconnecting};

/// The callback invocations, in order, as the event name and its cause.
#[derive(Clone, Default)]
struct Events(Arc<Mutex<Vec<(&'static str, String)>>>);

impl Events {
    fn of<C: Connection>(connection: &Reconnecting<C>) -> Self {
        let events = Self::default();
        let [lost, back, aborted] = [(); 3].map(|()| events.clone());
        connection.on_disconnect(move |error| lost.push("disconnect", error.to_string()));
        connection.on_reconnect(move || back.push("reconnect", String::new()));
        connection.on_reconnect_aborted(move |cause| {
            aborted.push("abort", format!("{cause} / {:?}", cause.source().map(ToString::to_string)))
        });
        events
    }

    fn push(&self, name: &'static str, cause: String) {
        self.0.lock().unwrap().push((name, cause));
    }

    fn names(&self) -> Vec<&'static str> {
        self.0.lock().unwrap().iter().map(|(name, _)| *name).collect()
    }

    fn cause(&self, index: usize) -> String {
        self.0.lock().unwrap()[index].1.clone()
    }

    async fn wait_for_count(&self, count: usize) {
        crate::support::wait_until("the callbacks fire", async || self.names().len() >= count).await;
    }
}
