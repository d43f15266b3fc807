use std::error::Error;
use std::mem;
use std::sync::{Arc, Mutex};

use super::supervisor::SITE;
use crate::call::report;
use crate::core::lock;

type ErrorCallback = dyn Fn(&(dyn Error + Send + Sync + 'static)) + Send + Sync;

#[derive(Default)]
pub(super) struct Callbacks {
    pub(super) disconnect: CallbackList<ErrorCallback>,
    pub(super) reconnect: CallbackList<dyn Fn() + Send + Sync>,
    pub(super) aborted: CallbackList<ErrorCallback>,
}

impl Callbacks {
    pub(super) fn clear(&self) {
        // Moved out first, so that the callbacks are dropped while no lock is held.
        drop((self.disconnect.take(), self.reconnect.take(), self.aborted.take()));
    }
}

pub(super) struct CallbackList<F: ?Sized>(Mutex<Vec<Arc<F>>>);

impl<F: ?Sized> CallbackList<F> {
    pub(super) fn add(&self, callback: Arc<F>) {
        lock(&self.0).push(callback);
    }

    pub(super) fn invoke(&self, name: &'static str, call: impl Fn(&F)) {
        // Cloned, so that a callback can register another without deadlocking.
        let callbacks = lock(&self.0).clone();
        for callback in callbacks {
            report::run_callback(&SITE, name, || call(&callback));
        }
    }

    fn take(&self) -> Vec<Arc<F>> {
        mem::take(&mut lock(&self.0))
    }
}

impl<F: ?Sized> Default for CallbackList<F> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}
