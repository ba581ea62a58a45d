//! The pool's real code under loom, which tries each interleaving and each permitted stale read.
//!
//! A thread cache is a loom cell, so two threads in one at once fail the model by themselves. A lost
//! wake-up is a deadlock, which loom reports too.

#![cfg(pinpool_loom)]

use std::{sync::Arc, time::Duration};

use loom::{
    sync::Notify,
    thread::{self, JoinHandle},
};
use pinpool::{KIB, MIB, Pool};

const PAGE: usize = 4 * KIB;

/// Loom's own stacks are too small to build a thread's cache on.
fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new().stack_size(64 * KIB).spawn(work).unwrap()
}

/// Runs `test` on a pool that has all of `limit`, and so needs no helper thread.
fn model(limit: usize, test: fn(Pool)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(3));
    builder.check(move || {
        let pool = move || Pool::builder().limit(limit).reserve(limit).build_unpinned().unwrap();
        spawn(move || test(pool())).join().unwrap();
    });
}

/// Whether the page is mapped. The pool's end unmaps it.
fn is_mapped(address: usize) -> bool {
    unsafe extern "C" {
        fn msync(address: usize, len: usize, flags: i32) -> i32;
    }
    // SAFETY: with `MS_ASYNC` the call only checks the range.
    unsafe { msync(address, PAGE, 1) == 0 }
}

#[test]
fn a_cache_against_reclaim() {
    model(PAGE, |pool| {
        drop(pool.try_lease::<u8>(PAGE).unwrap());
        let theirs = pool.clone();
        let thief = spawn(move || theirs.try_lease::<u8>(PAGE).ok());
        let own = pool.try_lease::<u8>(PAGE).ok();
        assert_ne!(own.is_some(), thief.join().unwrap().is_some(), "exactly one gets the block");
    });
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
