//! The pool's unfinished reads of cudarc's slices, by device address.
//!
//! A `CudaSlice` has one event for all its readers, and cudarc overwrites it at each read. A kernel
//! that reads the slice would thus hide an earlier download from a later upload. So the pool lists
//! its own reads here, and its writes wait for them.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use parking_lot::Mutex;

use crate::cuda::driver::{self, Event, Fault};

/// Where a read starts, and a serial number that tells reads of one address apart.
type Key = (u64, u64);

struct Table {
    /// Each read's end address, and an event that follows it.
    reads: BTreeMap<Key, (u64, Arc<Event>)>,
    serial: u64,
    /// No listed read is longer, which bounds how far back a search for overlaps must look.
    longest: u64,
}

static TABLE: Mutex<Table> = Mutex::new(Table { reads: BTreeMap::new(), serial: 0, longest: 0 });

/// Keeps some reads listed. Its owner drops it once they have ended.
#[derive(Default)]
pub(crate) struct Reads(Box<[Key]>);

impl Reads {
    /// Lists reads of these device addresses, all of which `event` follows.
    pub(super) fn list(ranges: &[Range<u64>], event: &Arc<Event>) -> Reads {
        let mut table = TABLE.lock();
        if table.reads.is_empty() {
            table.longest = 0;
        }
        let list = |range: &Range<u64>| {
            table.serial += 1;
            table.longest = table.longest.max(range.end - range.start);
            let key = (range.start, table.serial);
            table.reads.insert(key, (range.end, Arc::clone(event)));
            key
        };
        Reads(ranges.iter().map(list).collect())
    }

    #[cold]
    fn unlist(&self) {
        if driver::check_process().is_ok() {
            for key in &self.0 {
                // The event may be destroyed, which is a driver call, so the lock goes first.
                let read = TABLE.lock().reads.remove(key);
                drop(read);
            }
        }
    }
}

impl Drop for Reads {
    #[inline]
    fn drop(&mut self) {
        if !self.0.is_empty() {
            self.unlist();
        }
    }
}

/// Calls `wait` for each listed read that overlaps `range`, and then takes them all off the list.
/// The caller is about to write there, and the slice's write event will stand for those reads.
pub(super) fn before_write(
    range: Range<u64>,
    mut wait: impl FnMut(&Event) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let (keys, events): (Vec<_>, Vec<_>) = {
        let table = TABLE.lock();
        let near =
            table.reads.range((range.start.saturating_sub(table.longest), 0)..(range.end, 0));
        let overlapping = near.filter(|(_, (end, _))| *end > range.start);
        overlapping.map(|(key, (_, event))| (*key, Arc::clone(event))).unzip()
    };
    events.iter().try_for_each(|event| wait(event))?;
    drop(Reads(keys.into()));
    Ok(())
}
