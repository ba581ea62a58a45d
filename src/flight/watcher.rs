//! The one thread that wakes awaited copies. It starts when one is first awaited, and ends when
//! none has been for a moment. It holds no pool, stream or buffer.

use std::{
    io,
    sync::{Arc, Weak},
    task::Waker,
    thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

use super::{Marker, Probe, Queues, marker::Position};
use crate::{
    driver::{Event, Fault},
    os::backoff::Backoff,
};

/// Starting a thread takes 50 us, which is nothing beside this.
const LINGER: Duration = Duration::from_millis(250);

/// `None` while the thread is not running.
static ARRIVALS: Mutex<Option<Vec<Watch>>> = Mutex::new(None);
static ARRIVED: Condvar = Condvar::new();

/// A task's wish to be woken. It is empty once the task has been woken or has lost interest.
#[derive(Default)]
pub(super) struct Interest(Arc<Mutex<Option<Waker>>>);

struct Watch {
    position: Position,
    event: Weak<Event>,
    waker: Arc<Mutex<Option<Waker>>>,
}

impl Interest {
    /// Has `waker` woken once the marker has been reached, or has failed.
    pub(super) fn register(&self, marker: &Marker, waker: &Waker) -> io::Result<()> {
        let waker = waker.clone();
        let earlier = self.0.lock().replace(waker);
        if earlier.is_some() {
            return Ok(());
        }
        let mut arrivals = ARRIVALS.lock();
        if arrivals.is_none()
            && let Err(error) = thread::Builder::new().name("pinpool-watcher".into()).spawn(watch)
        {
            // Left there, it would tell the next poll that the copy is being watched.
            let waker = self.0.lock().take();
            drop((arrivals, waker));
            return Err(error);
        }
        let (event, waker) = (Arc::downgrade(&marker.event), Arc::clone(&self.0));
        arrivals.get_or_insert_default().push(Watch { position: marker.position, event, waker });
        ARRIVED.notify_one();
        Ok(())
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        let waker = self.0.lock().take();
        drop(waker);
    }
}

impl Probe for Watch {
    fn position(&self) -> Position {
        self.position
    }

    fn probe(&self) -> Result<bool, Fault> {
        let wanted = self.waker.lock().is_some();
        match self.event.upgrade() {
            Some(event) if wanted => event.get().is_done(),
            // Leaves the queue without vouching for the marks before it.
            _ => Err(Fault { call: "", code: 0 }),
        }
    }
}

fn watch() {
    let (mut queues, mut backoff) = (Queues::<Watch>::default(), Backoff::new());
    loop {
        let mut arrivals = ARRIVALS.lock();
        if arrivals.as_ref().is_some_and(Vec::is_empty) {
            let idle = queues.streams() == 0;
            ARRIVED.wait_for(&mut arrivals, if idle { LINGER } else { backoff.interval() });
            if arrivals.take_if(|arrivals| idle && arrivals.is_empty()).is_some() {
                return;
            }
        }
        for arrival in arrivals.replace(Vec::new()).into_iter().flatten() {
            queues.push(arrival);
            backoff = Backoff::new();
        }
        drop(arrivals);
        queues.sweep(true, |watch, _| {
            backoff = Backoff::new();
            // The task asks the driver itself, so it sees any fault and survives a false alarm.
            let waker = watch.waker.lock().take();
            waker.into_iter().for_each(Waker::wake);
        });
    }
}
