//! Copies and leases as futures.

use std::{
    panic,
    pin::Pin,
    sync::{
        Barrier,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
};

use crate::support::*;

fn threads_named(name: &str) -> usize {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = tasks.filter_map(|task| std::fs::read_to_string(task.path().join("comm")).ok());
    names.filter(|found| found.trim() == name).count()
}

/// Awaits one copy with `waker` and a later one with an ordinary task, which must still be woken.
fn a_later_task_is_woken_despite(waker: Waker) {
    let (pool, stream) = setup(MIB);
    let (mut slice, task) = (zeros(&stream, 100), Arc::new(Wakes::default()));
    let gate = Gate::shut(&stream);
    let mut copies =
        [1, 2].map(|byte| filled(&pool, byte, 100).upload(&mut slice, &stream).unwrap());
    assert!(Pin::new(&mut copies[0]).poll(&mut Context::from_waker(&waker)).is_pending());
    drop(waker);
    assert!(task.poll(&mut copies[1]).is_pending());
    gate.open();
    eventually("the wake", || task.count() == 1);
}

/// A waker, or a panic's payload, that panics when it is dropped.
struct Bomb;

impl Wake for Bomb {
    fn wake(self: Arc<Self>) {}
}

impl Drop for Bomb {
    fn drop(&mut self) {
        // Unlike `panic!`, this prints nothing.
        panic::resume_unwind(Box::new(()));
    }
}

tests!(
    #[needs(Driver)]
    fn a_waker_that_panics_loses_only_its_own_task() {
        struct Panics;
        impl Wake for Panics {
            fn wake(self: Arc<Self>) {
                panic::resume_unwind(Box::new(Bomb));
            }
        }
        a_later_task_is_woken_despite(Arc::new(Panics).into());
        a_later_task_is_woken_despite(Arc::new(Bomb).into());
    }

    #[needs(Driver)]
    fn a_waker_that_blocks_loses_only_its_own_task() {
        struct Blocks(Barrier);
        impl Wake for Blocks {
            fn wake(self: Arc<Self>) {
                self.0.wait();
            }
        }
        let blocks = Arc::new(Blocks(Barrier::new(2)));
        a_later_task_is_woken_despite(Arc::clone(&blocks).into());
        blocks.0.wait();
        if cfg!(target_os = "linux") {
            eventually("both threads end", || {
                threads_named("pinpool-watcher") + threads_named("pinpool-standby") == 0
            });
        }
    }

    #[needs(Driver)]
    fn a_waker_that_panics_as_its_copy_is_dropped_frees_no_block_early() {
        let (pool, stream) = setup(MIB);
        let mut slice = zeros(&stream, MIB);
        let gate = Gate::shut(&stream);
        let mut copy = filled(&pool, 1, MIB).upload(&mut slice, &stream).unwrap();
        assert!(
            Pin::new(&mut copy).poll(&mut Context::from_waker(&Arc::new(Bomb).into())).is_pending()
        );
        drop(copy);
        refused!(pool.try_lease::<u8>(MIB), Error::Exhausted { .. });
        gate.open();
    }

    #[needs(Driver)]
    fn ten_thousand_copies_complete_on_one_thread_while_a_timer_runs() {
        let (pool, stream) = setup(8 * MIB);
        let (mut slice, ticks) = (on_device(&stream, &[0_u32; 16]), Arc::new(AtomicUsize::new(0)));
        block_on(async {
            let counter = Arc::clone(&ticks);
            tokio::spawn(async move {
                loop {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                    counter.fetch_add(1, SeqCst);
                }
            });
            for round in 0..50 {
                let (gate, mut tasks) = (Gate::shut(&stream), Vec::new());
                for value in round * 100..round * 100 + 100 {
                    let mut lease = pool.lease_async::<u32>(16).await.unwrap();
                    lease.fill(value);
                    let up = lease.upload(&mut slice, &stream).unwrap();
                    let down = pool.download(&slice, &stream).unwrap();
                    tasks.push(tokio::spawn(up));
                    tasks.push(tokio::spawn(async move {
                        down.await.inspect(|lease| assert_eq!(**lease, [value; 16]))
                    }));
                }
                // The timer fires while all of these are awaited, and none has ended.
                let before = ticks.load(SeqCst);
                while ticks.load(SeqCst) < before + 2 {
                    tokio::task::yield_now().await;
                }
                assert!(!tasks.iter().any(|task| task.is_finished()));
                // The standby has the watcher's name until it first runs. A second watcher would
                // stay for as long as the gate is shut.
                eventually("one thread watches them all", || {
                    !cfg!(target_os = "linux") || threads_named("pinpool-watcher") <= 1
                });
                gate.open();
                for task in tasks {
                    task.await.unwrap().unwrap();
                }
            }
        });
    }

    #[needs(Driver)]
    fn only_the_latest_waker_is_woken_and_only_at_the_end() {
        let (pool, stream) = setup(MIB);
        let mut slice = zeros(&stream, 100);
        let gate = Gate::shut(&stream);
        let mut copy = filled(&pool, 1, 100).upload(&mut slice, &stream).unwrap();
        let wakes = [(); 2].map(|()| Arc::new(Wakes::default()));
        for wakes in &wakes {
            assert!(wakes.poll(&mut copy).is_pending());
        }
        gate.holds_back(|| eventually("the wake", || wakes[1].count() == 1));
        assert!(poll_once(&mut copy).is_ready() && copy.is_done().unwrap());
        assert_eq!(wakes[0].count(), 0);
        refused!(copy.wait(), Error::Invalid { .. });
    }

    #[needs(Driver)]
    fn a_future_dropped_half_way_keeps_its_block_and_strands_no_other() {
        let (pool, stream) = setup(2 * MIB);
        let mut slice = zeros(&stream, MIB);
        let gate = Gate::shut(&stream);
        let awaited = filled(&pool, 1, MIB).upload(&mut slice, &stream).unwrap();
        let cancelled = filled(&pool, 2, MIB).upload(&mut slice, &stream).unwrap();
        assert!(
            block_on(async { tokio::time::timeout(Duration::from_millis(10), cancelled).await })
                .is_err()
        );
        refused!(pool.try_lease::<u8>(1), Error::Exhausted { .. });
        assert_all(&gate.holds_back(|| block_on(awaited)).unwrap(), 1);
        assert_all(&read(&stream, &slice), 2);
    }

    #[needs(Driver, Proc)]
    fn a_cancelled_await_leaves_no_waker_and_no_thread_behind() {
        let (pool, stream) = setup(MIB);
        let (mut slice, task) = (zeros(&stream, 100), Arc::new(Wakes::default()));
        let gate = Gate::shut(&stream);
        let mut copy = filled(&pool, 1, 100).upload(&mut slice, &stream).unwrap();
        assert!(task.poll(&mut copy).is_pending());
        eventually("the watcher starts", || threads_named("pinpool-watcher") == 1);
        drop(copy);
        assert_eq!(Arc::strong_count(&task), 1);
        eventually("the watcher ends", || threads_named("pinpool-watcher") == 0);
        gate.open();
    }

    #[needs(Driver)]
    fn a_gated_copy_delays_no_awaited_copy_of_another_stream() {
        let (pool, stuck) = setup(MIB);
        let (flowing, mut first) = (another(&stuck), zeros(&stuck, 100));
        let mut second = zeros(&flowing, 100);
        let (gate, brief) = (Gate::shut(&stuck), Gate::shut(&flowing));
        let mut waiting = filled(&pool, 1, 100).upload(&mut first, &stuck).unwrap();
        assert!(poll_once(&mut waiting).is_pending());
        let copy = filled(&pool, 2, 100).upload(&mut second, &flowing).unwrap();
        brief.holds_back(|| block_on(copy)).unwrap();
        gate.open();
    }

    #[needs(StandIn, Proc)]
    fn helper_threads_start_when_needed_and_end_by_themselves() {
        let pool = Pool::builder().limit(8 * MIB).build(&context()).unwrap();
        drop(pool.lease::<u8>(MIB).unwrap());
        assert_eq!(threads_named("pinpool"), 0);
        let held = [(); 2].map(|()| block_on(pool.lease_async::<u8>(3 * MIB)).unwrap());
        assert_eq!(threads_named("pinpool"), 1);
        drop((pool, held));
        eventually("the threads end", || {
            threads_named("pinpool") + threads_named("pinpool-watcher") == 0
        });
    }

    #[needs(Driver, Seccomp)]
    fn with_no_threads_to_be_had_sleepers_get_an_error_and_all_else_works() {
        let (pool, stream) = setup(4 * MIB);
        let (mut slice, data) = (zeros(&stream, 16 * MIB), random(1, 16 * MIB));
        eventually("the watcher ends", || threads_named("pinpool-watcher") == 0);
        let gate = Gate::shut(&stream);
        drop(filled(&pool, 1, 2 * MIB).upload(&mut slice, &stream).unwrap());
        let mut copy = filled(&pool, 2, 2 * MIB).upload(&mut slice, &stream).unwrap();
        thread::scope(|scope| {
            let awake = scope.spawn(|| pool.lease::<u8>(2 * MIB).map(drop));
            eventually("it queues", || pool.stats().waits == 1);
            forbid_new_threads();
            assert_says(
                &refused!(pool.lease_timeout::<u8>(MIB, FOREVER), Error::Thread { .. }),
                &["limit on threads"],
            );
            for _ in 0..2 {
                assert!(matches!(poll_once(&mut copy), Poll::Ready(Err(Error::Thread { .. }))));
            }
            refused!(
                Pool::builder().release_idle_after(FOREVER).build_unpinned(),
                Error::Thread { .. }
            );
            gate.open();
            awake.join().unwrap().unwrap();
        });
        assert_all(&copy.wait().unwrap(), 2);
        pool.upload_slice(&data, &mut slice, &stream).unwrap();
        assert!(read(&stream, &slice) == data);
    }

    /// The waker is the pool's last owner, and the helper thread is the one that wakes it.
    #[needs(StandIn)]
    fn the_helper_may_drop_its_own_pool() {
        struct Owner(std::sync::Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>);
        impl Wake for Owner {
            fn wake(self: Arc<Self>) {
                self.0.lock().unwrap().take();
            }
        }
        let (pool, pinned) =
            (Pool::builder().limit(8 * MIB).build(&context()).unwrap(), sim("host"));
        sim("block cuMemAllocHost_v2");
        let owner = Arc::new(Owner(
            Some(Box::pin(async move { drop(pool.lease_async::<u8>(MIB).await) }) as _).into(),
        ));
        let waker = Waker::from(Arc::clone(&owner));
        assert!(
            owner
                .0
                .lock()
                .unwrap()
                .as_mut()
                .unwrap()
                .as_mut()
                .poll(&mut Context::from_waker(&waker))
                .is_pending()
        );
        sim("heal");
        eventually("the pool ends", || sim("calls cuMemFreeHost") == 1 && sim("host") == pinned);
    }
);
