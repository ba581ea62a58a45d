//! Telling a producer that exited from one that was killed, when it was never dropped.
//!
//! `exit` runs a handler that says goodbye on every connection. `_exit` runs nothing, so the consumer
//! also asks the kernel how the process ended, which an older kernel forgets once the process is reaped.

use std::sync::{Arc, Once, Weak};

use parking_lot::Mutex;

use super::{channel::Channel, message::Request};
use crate::base::os::{exit, fork::PerProcess};

static OPEN: PerProcess<Mutex<Vec<Weak<Channel>>>> = PerProcess::new();

/// Has the process say goodbye on this channel, if that is still open when it exits.
pub(super) fn say_goodbye_at_exit(channel: &Arc<Channel>) {
    extern "C" fn say_goodbye() {
        for channel in OPEN.get().lock().iter().filter_map(Weak::upgrade) {
            channel.send_at_once(Request::Goodbye {});
        }
    }
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| exit::at_exit(say_goodbye));
    let mut channels = OPEN.get().lock();
    channels.retain(|channel| channel.strong_count() > 0);
    channels.push(Arc::downgrade(channel));
}
