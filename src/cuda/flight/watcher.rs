//! The one thread that wakes awaited copies. It starts when one is first awaited, and ends when
//! none has been for a moment. It holds no pool, stream or buffer.
//!
//! Wakers are user code. One that panics is contained. One that blocks keeps the thread that called
//! it, and a standby thread, which otherwise only sleeps, takes over the watch.

use std::{
    collections::VecDeque,
    io,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::SeqCst},
        mpsc::{self, RecvTimeoutError},
    },
    task::Waker,
    thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

use crate::base::os::{backoff::Backoff, wake};
use crate::cuda::{
    driver::Event,
    order::{Marker, Position, Probe, Queues},
};

/// Starting a thread takes 50 us, which is nothing beside this.
const LINGER: Duration = Duration::from_millis(250);
/// A waker that has not returned after this long is taken to be blocked. It is far longer than a
/// busy machine leaves a thread unscheduled.
const BLOCKED_AFTER: Duration = Duration::from_millis(500);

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

/// All that the standby needs in order to take over. No lock is held while a waker runs.
#[derive(Default)]
struct Watcher {
    queues: Mutex<Queues<Watch>>,
    due: Mutex<VecDeque<Waker>>,
    /// Rises before and after each wake, so it is odd during one. Whichever thread makes it even
    /// again has the watch.
    turn: AtomicU64,
}

impl Interest {
    /// Has `waker` woken once the marker has been reached, or has failed.
    pub(super) fn register(&self, marker: &Marker, waker: &Waker) -> io::Result<()> {
        let waker = waker.clone();
        let earlier = self.0.lock().replace(waker);
        if let Some(earlier) = earlier {
            wake::discard(earlier);
            return Ok(());
        }
        let mut arrivals = ARRIVALS.lock();
        if arrivals.is_none()
            && let Err(error) = thread::Builder::new()
                .name("pinpool-watcher".into())
                .spawn(|| watch(&Arc::default()))
        {
            // Left there, it would tell the next poll that the copy is being watched.
            let waker = self.0.lock().take();
            drop(arrivals);
            waker.into_iter().for_each(wake::discard);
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
        waker.into_iter().for_each(wake::discard);
    }
}

/// Why a copy is no longer watched, though it is not known to have ended.
enum Unwatched {
    /// Its future was dropped, or has the buffer back.
    Cancelled,
    /// The driver cannot say. The task finds the same fault when it asks.
    Failed,
}

impl Probe for Watch {
    type Unknown = Unwatched;

    fn position(&self) -> Position {
        self.position
    }

    fn probe(&self) -> Result<bool, Unwatched> {
        let wanted = self.waker.lock().is_some();
        match self.event.upgrade() {
            Some(event) if wanted => event.get().is_done().or(Err(Unwatched::Failed)),
            _ => Err(Unwatched::Cancelled),
        }
    }
}

fn watch(watcher: &Arc<Watcher>) {
    let (_standby, mut backoff) = (start_standby(Arc::clone(watcher)), Backoff::new());
    while wake_due(watcher) {
        let mut queues = watcher.queues.lock();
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
        queues.take_ended(true, |watch, _| {
            backoff = Backoff::new();
            // The task asks the driver itself, so it sees any fault and survives a false alarm.
            let waker = watch.waker.lock().take();
            watcher.due.lock().extend(waker);
        });
    }
}

/// Wakes the tasks whose copies have ended. Returns false if the standby has taken over meanwhile.
fn wake_due(watcher: &Watcher) -> bool {
    loop {
        let Some(waker) = watcher.due.lock().pop_front() else { return true };
        let turn = watcher.turn.fetch_add(1, SeqCst) + 1;
        wake::wake(waker);
        if watcher.turn.compare_exchange(turn, turn + 1, SeqCst, SeqCst).is_err() {
            return false;
        }
    }
}

/// Starts the standby, which ends when the result drops. If it cannot start, the watch goes on
/// without one.
fn start_standby(watcher: Arc<Watcher>) -> mpsc::Sender<()> {
    let (watching, ended) = mpsc::channel();
    let stand_by = move || {
        let mut seen = 0;
        while ended.recv_timeout(BLOCKED_AFTER) == Err(RecvTimeoutError::Timeout) {
            if seen % 2 == 1
                && watcher.turn.compare_exchange(seen, seen + 1, SeqCst, SeqCst).is_ok()
            {
                return watch(&watcher);
            }
            seen = watcher.turn.load(SeqCst);
        }
    };
    _ = thread::Builder::new().name("pinpool-standby".into()).spawn(stand_by);
    watching
}
