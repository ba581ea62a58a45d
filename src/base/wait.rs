//! Blocking a thread on a future.

use std::{
    ops::ControlFlow,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
};

/// Polls `future` until it is ready, or until `pause` gives up and says why.
///
/// `pause` sleeps until `waker` is called, and may return sooner. The future keeps its place in any
/// queue meanwhile, so that is where a caller looks at a clock, a socket or a signal.
pub(crate) fn block_on<F: Future, Reason>(
    future: F,
    waker: &Waker,
    mut pause: impl FnMut() -> ControlFlow<Reason>,
) -> Result<F::Output, Reason> {
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(waker)) {
            return Ok(output);
        }
        if let ControlFlow::Break(reason) = pause() {
            return Err(reason);
        }
    }
}

/// The waker for a `pause` that parks this thread.
pub(crate) fn unparker() -> Waker {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    Waker::from(Arc::new(Unpark(thread::current())))
}
