//! The blocks that are out, by address.
//!
//! Every pinned tensor passes through here twice, so the commonest case is kept short: a block that is
//! freed with no use noted, and whose address is the next to be leased.

#![forbid(unsafe_code)]

use std::{collections::BTreeMap, mem, ops::Range, sync::Arc};

use super::entry::{Block, Entry};
use crate::base::os::children::Moment;
use crate::pools::{device::DeviceLease, host::Lease};

#[derive(Default)]
pub(super) struct Table {
    slots: BTreeMap<usize, Slot>,
    /// The block that was freed last, if none has been added since. Its slot is kept, empty.
    vacant: Option<usize>,
}

struct Slot {
    len: usize,
    leased_at: Moment,
    held: Held,
}

pub(super) enum Held {
    Nothing,
    /// No use of it has been noted, so it needs no entry yet.
    Unused(Lease<u8>),
    Used(Box<Entry>),
}

impl Held {
    pub(super) fn on_device(lease: DeviceLease<u8>) -> Held {
        Held::Used(Entry::new(lease.len(), Block::Device(Arc::new(lease))))
    }

    /// The entry, which is made if need be.
    pub(super) fn entry(&mut self) -> Option<&mut Entry> {
        *self = match mem::replace(self, Held::Nothing) {
            Held::Unused(lease) => {
                Held::Used(Entry::new(lease.len(), Block::Host(lease.into_shared())))
            }
            held => held,
        };
        if let Held::Used(entry) = self { Some(entry) } else { None }
    }
}

impl Table {
    #[inline(always)]
    pub(super) fn add(&mut self, address: usize, len: usize, leased_at: Moment, held: Held) {
        let vacant = self.vacant.take();
        match vacant.filter(|&vacant| vacant == address).and_then(|_| self.slots.get_mut(&address))
        {
            Some(slot) => *slot = Slot { len, leased_at, held },
            None => self.replace(vacant, address, Slot { len, leased_at, held }),
        }
    }

    #[inline(never)]
    fn replace(&mut self, vacant: Option<usize>, address: usize, slot: Slot) {
        vacant.inspect(|vacant| drop(self.slots.remove(vacant)));
        self.slots.insert(address, slot);
    }

    /// Takes out the block that starts at `address`, with its length and when it was leased.
    #[inline(always)]
    pub(super) fn remove(&mut self, address: usize) -> Option<(usize, Moment, Held)> {
        if let Some(vacant) = self.vacant.take() {
            self.slots.remove(&vacant);
        }
        let slot = self.slots.get_mut(&address)?;
        self.vacant = Some(address);
        Some((
            mem::take(&mut slot.len),
            slot.leased_at,
            mem::replace(&mut slot.held, Held::Nothing),
        ))
    }

    /// The block that `address` lies in.
    pub(super) fn find(&mut self, address: usize) -> Option<(Range<usize>, &mut Held)> {
        let (&start, slot) = self.slots.range_mut(..=address).next_back()?;
        (address - start < slot.len).then_some((start..start + slot.len, &mut slot.held))
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        mem::take(&mut self.slots).into_values().for_each(mem::forget);
    }
}
