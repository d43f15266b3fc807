//! Captures the runtime's tracing events on this thread as text.

use std::cell::RefCell;
use std::io;
use std::sync::Once;

use tracing::Level;

thread_local! {
    static TEXT: RefCell<Option<Vec<u8>>> = const { RefCell::new(None) };
}

/// All tests share one subscriber, because tracing caches callsite interest for the whole process.
pub struct Logs;

impl Logs {
    pub fn capture() -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            tracing_subscriber::fmt().with_max_level(Level::DEBUG).without_time().with_writer(|| Self).init()
        });
        TEXT.set(Some(Vec::new()));
        Self
    }

    /// Returns the lines logged since the previous call.
    pub fn take(&self) -> Vec<String> {
        let text = String::from_utf8(TEXT.replace(Some(Vec::new())).unwrap()).unwrap();
        text.lines().filter(|line| line.contains("retry_runtime:")).map(|line| line.trim().to_owned()).collect()
    }
}

impl io::Write for Logs {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _ = TEXT.try_with(|text| text.borrow_mut().as_mut().map(|text| text.extend(bytes)));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
