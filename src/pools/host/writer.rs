//! A lease that grows as it is written.

#![forbid(unsafe_code)]

use std::{fmt, io, ops::Deref, time::Duration};

use super::{Lease, Pool};
use crate::base::error::{Error, Result};
use crate::heap::carve::{Class, PAGE};

/// An [`io::Write`] that ends as a lease, from [`Pool::writer`]. It derefs to what has been written.
///
/// It grows in place while free memory follows it, and otherwise moves to a larger block. In a pool
/// that is reserved whole, a stream can reach the limit. A pool that grows must hold the old block
/// beside the new one, so there a stream can reach about two thirds of it.
///
/// A write that finds no room fails with the pool's [`Error`], inside the [`io::Error`]. It writes
/// nothing, and all earlier writes are kept.
///
/// ```
/// # let pool = pinpool::Pool::builder().limit(pinpool::MIB).build_unpinned()?;
/// let mut writer = pool.writer();
/// std::io::copy(&mut &b"a body of unknown length"[..], &mut writer)?;
/// assert_eq!(writer.into_lease().len(), 24);
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct Writer {
    pool: Pool,
    /// Its length is the writer's capacity.
    lease: Lease<u8>,
    len: usize,
}

impl Pool {
    /// Starts a lease whose length is not known yet. It takes no memory until the first write.
    pub fn writer(&self) -> Writer {
        Writer { pool: self.clone(), lease: Lease::empty(), len: 0 }
    }
}

impl Writer {
    /// All that has been written, in a lease that is no larger than it needs to be.
    pub fn into_lease(mut self) -> Lease<u8> {
        self.lease.truncate(self.len);
        self.lease.shrink_to_fit();
        self.lease
    }

    /// Makes room for `needed` bytes, and for twice as many if it can.
    fn grow(&mut self, needed: usize) -> Result<()> {
        let least = needed.next_multiple_of(PAGE);
        let wanted = least.max(2 * self.lease.len());
        if self.lease.resize_in_place(wanted)? || self.lease.resize_in_place(least)? {
            return Ok(());
        }
        match self.lease_larger(least, wanted) {
            Ok(mut larger) => {
                // Give the excess back. Others may lease it, and if they do not, the writer can
                // grow into it.
                if larger.len() > wanted {
                    larger.resize_in_place(wanted)?;
                }
                larger[..self.len].copy_from_slice(self);
                self.lease = larger;
                Ok(())
            }
            // The attempt emptied the caches, which may have held the bytes that follow.
            Err(_) if self.lease.resize_in_place(least)? => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn lease_larger(&self, least: usize, wanted: usize) -> Result<Lease<u8>> {
        // A block of more than a third of the pool leaves no room for one twice its size. So this
        // is the writer's last chance to move, and it takes the longest block that there is room
        // for.
        let stats = self.pool.stats();
        let room = stats.limit.saturating_sub(stats.leased + stats.in_flight);
        let is_last_move = wanted > (room + self.lease.len()) / 3;
        let longest = Class::within(room).filter(|_| is_last_move).map(Class::size);
        for len in longest.into_iter().chain([wanted]).filter(|&len| least < len && len <= room) {
            match self.pool.lease_timeout(len, Duration::ZERO) {
                Err(Error::Timeout { .. } | Error::OutOfMemory { .. }) => {}
                lease => return lease,
            }
        }
        self.pool.lease(least)
    }
}

impl io::Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.pool.check_process()?;
        let end = self.len + bytes.len();
        if end > self.lease.len() {
            self.grow(end)?;
        }
        self.lease[self.len..end].copy_from_slice(bytes);
        self.len = end;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Deref for Writer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.lease[..self.len]
    }
}

impl fmt::Debug for Writer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Writer").field("len", &self.len).finish_non_exhaustive()
    }
}
