//! The pool's real code under loom, which tries each interleaving and each permitted stale read.
//!
//! A thread cache is a loom cell, so two threads in one at once fail the model by themselves. A lost
//! wake-up is a deadlock, which loom reports too.

#![cfg(pinpool_loom)]

use std::{
    sync::{
        Arc,
        atomic::Ordering::{Relaxed, Release},
    },
    time::Duration,
};

use loom::{
    cell::Cell,
    sync::{Notify, atomic::AtomicUsize},
    thread::{self, JoinHandle},
};
use pinpool::{
    KIB, MIB, Pool,
    model::{Guards, Lock, acquire_if, assume_membarrier},
};

const PAGE: usize = 4 * KIB;

/// Loom's own stacks are too small to build a thread's cache on.
fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new().stack_size(64 * KIB).spawn(work).unwrap()
}

/// Runs `test` on a pool that has all of `limit`, and so needs no helper thread.
fn model(limit: usize, test: fn(Pool)) {
    model_on(true, limit, test);
}

fn model_on(has_membarrier: bool, limit: usize, test: fn(Pool)) {
    assume_membarrier(has_membarrier);
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(3));
    builder.check(move || {
        let pool = move || Pool::builder().limit(limit).reserve(limit).build_unpinned().unwrap();
        spawn(move || test(pool())).join().unwrap();
    });
}

/// A count in ordinary memory.
#[derive(Default)]
struct Plain(Cell<usize>);

// SAFETY: loom runs one thread at a time, and fails the model at any two uses that have no order.
unsafe impl Sync for Plain {}

impl Plain {
    fn add_one(&self) {
        self.0.set(self.0.get() + 1);
    }
}

/// Whether the page is mapped. The pool's end unmaps it.
fn is_mapped(address: usize) -> bool {
    unsafe extern "C" {
        fn msync(address: usize, len: usize, flags: i32) -> i32;
        safe fn getpagesize() -> i32;
    }
    let start = address - address % getpagesize() as usize;
    // SAFETY: with `MS_ASYNC` the call only checks the range.
    unsafe { msync(start, 1, 1) == 0 }
}

fn race_for_a_cached_block(pool: Pool) {
    drop(pool.try_lease::<u8>(PAGE).unwrap());
    let theirs = pool.clone();
    let thief = spawn(move || theirs.try_lease::<u8>(PAGE).ok());
    let own = pool.try_lease::<u8>(PAGE).ok();
    assert_ne!(own.is_some(), thief.join().unwrap().is_some(), "exactly one gets the block");
}

#[test]
fn a_cache_against_reclaim() {
    model(PAGE, race_for_a_cached_block);
}

#[test]
fn a_cache_against_reclaim_without_membarrier() {
    model_on(false, PAGE, race_for_a_cached_block);
}

#[test]
fn a_cache_against_reclaim_and_its_threads_exit() {
    model(PAGE, |pool| {
        let (theirs, cached) = (pool.clone(), Arc::new(Notify::new()));
        let signal = Arc::clone(&cached);
        let owner = spawn(move || {
            drop(theirs.try_lease::<u8>(PAGE));
            signal.notify();
        });
        cached.wait();
        let lease = pool.lease_timeout::<u8>(PAGE, Duration::MAX).unwrap();
        owner.join().unwrap();
        assert_eq!((pool.stats().leased, pool.stats().cached), (lease.len(), 0));
    });
}

#[test]
fn a_cache_against_a_visit_that_leaves_it_stocked() {
    model(PAGE, |pool| {
        drop(pool.try_lease::<u8>(PAGE).unwrap());
        let theirs = pool.clone();
        let reader = spawn(move || theirs.class_stats().classes);
        drop(pool.try_lease::<u8>(PAGE).unwrap());
        assert!(reader.join().unwrap().iter().all(|row| row.in_use + row.cached == 1));
    });
}

#[test]
fn a_waiter_against_a_warm_drop() {
    model(PAGE, |pool| {
        let (lease, theirs) = (pool.try_lease::<u8>(PAGE).unwrap(), pool.clone());
        let waiter =
            spawn(move || theirs.lease_timeout::<u8>(PAGE, Duration::MAX).map(|l| l.len()));
        drop(lease);
        // This thread lives on, so only the protocol can get the block out of its cache.
        assert_eq!(waiter.join().unwrap().unwrap(), PAGE);
    });
}

#[test]
fn a_waiter_against_a_drop_into_the_depot() {
    model(MIB, |pool| {
        let (lease, theirs) = (pool.try_lease::<u8>(PAGE).unwrap(), pool.clone());
        // A thread that has never leased passes the block on at once.
        let dropper = spawn(move || drop(lease));
        assert_eq!(theirs.lease_timeout::<u8>(MIB, Duration::MAX).unwrap().len(), MIB);
        dropper.join().unwrap();
    });
}

#[test]
fn teardown_against_a_live_lease() {
    model(PAGE, |pool| {
        let mut lease = pool.try_lease::<u8>(PAGE).unwrap();
        let address = lease.as_ptr().addr();
        let closer = spawn(move || drop(pool));
        thread::yield_now();
        lease.fill(1);
        drop(lease);
        closer.join().unwrap();
        assert!(!is_mapped(address), "neither drop ended the pool");
    });
}

#[test]
fn teardown_against_two_leases_and_a_threads_exit() {
    model(2 * PAGE, |pool| {
        let [first, second] = [(); 2].map(|()| pool.try_lease::<u8>(PAGE).unwrap());
        let address = first.as_ptr().addr();
        let other = spawn(move || drop(second));
        drop(pool);
        assert!(is_mapped(address), "the pool ended under a lease");
        drop(first);
        other.join().unwrap();
        assert!(!is_mapped(address), "no drop ended the pool");
    });
}

#[test]
fn a_holder_of_the_lock_sees_what_the_last_one_did() {
    loom::model(|| {
        let shared = Arc::new((Lock::default(), Plain::default()));
        // The first use makes the flag.
        drop(shared.0.try_lock());
        let add = |(lock, count): &(Lock, Plain)| lock.try_lock().map(|_held| count.add_one());
        let theirs = Arc::clone(&shared);
        let other = spawn(move || add(&theirs));
        let holders = [add(&shared), other.join().unwrap()].iter().flatten().count();
        assert!(holders > 0 && shared.1.0.get() == holders);
    });
}

#[test]
fn a_lease_that_finds_no_guard_sees_each_ones_record() {
    loom::model(|| {
        let (guards, records) = (Guards::counting(2), Arc::new(<[Plain; 2]>::default()));
        let users = [0, 1].map(|user| {
            let (guards, records) = (guards.clone(), Arc::clone(&records));
            spawn(move || {
                records[user].add_one();
                guards.remove();
            })
        });
        while guards.any() {
            thread::yield_now();
        }
        assert!(records.iter().all(|record| record.0.get() == 1));
        users.into_iter().for_each(|user| user.join().unwrap());
    });
}

/// The count is kept as the standard `Arc` keeps it. Loom's own reads it with a stronger ordering.
#[test]
fn the_last_owner_sees_what_the_other_did() {
    loom::model(|| {
        let shared = Arc::new((AtomicUsize::new(2), Plain::default()));
        let theirs = Arc::clone(&shared);
        let other = spawn(move || {
            theirs.1.add_one();
            theirs.0.fetch_sub(1, Release);
        });
        while !acquire_if(shared.0.load(Relaxed) == 1) {
            thread::yield_now();
        }
        assert_eq!(shared.1.0.get(), 1);
        other.join().unwrap();
    });
}
