//! Pools over the caller's memory, and reports of chunks as they come and go.

use std::{
    ops::{Deref, DerefMut, Range},
    sync::Mutex,
};

use crate::support::*;

/// Memory whose drop can be seen, and which starts off a page boundary.
struct Region {
    bytes: Vec<u8>,
    _alive: Arc<()>,
}

impl Region {
    fn new(len: usize) -> (Region, std::sync::Weak<()>) {
        let alive = Arc::new(());
        (Region { bytes: vec![9; len + 1], _alive: Arc::clone(&alive) }, Arc::downgrade(&alive))
    }
}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[1..]
    }
}

impl DerefMut for Region {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[1..]
    }
}

/// The chunks that have been added and not removed, as a network library would keep them.
#[derive(Clone, Default)]
struct Mirror(Arc<Mutex<Vec<Range<usize>>>>);

impl Mirror {
    fn callback(&self) -> impl Fn(ChunkEvent) + Send + Sync + 'static {
        let chunks = Arc::clone(&self.0);
        move |event| {
            let mut chunks = chunks.lock().unwrap();
            match event {
                ChunkEvent::Added(chunk) => chunks.push(chunk),
                ChunkEvent::Removing(chunk) => {
                    let index = chunks.iter().position(|known| *known == chunk).unwrap();
                    chunks.remove(index);
                }
            }
            chunks.sort_by_key(|chunk| chunk.start);
        }
    }

    fn chunks(&self) -> Vec<Range<usize>> {
        self.0.lock().unwrap().clone()
    }
}

tests!(
    #[needs(Driver)]
    fn a_pool_pins_and_carves_the_whole_pages_of_a_region() {
        let (context, (region, _)) = (context(), Region::new(4 * MIB));
        let (stream, span) = (context.new_stream().unwrap(), region.as_ptr_range());
        let pool = Pool::builder().reserve(GIB).build_over(region, &context).unwrap();
        let start = span.start.addr().next_multiple_of(4 * KIB);
        let chunk = start..start + 4 * MIB - 4 * KIB;
        assert_eq!((pool.trim().unwrap(), pool.chunks()), (0, vec![chunk.clone()]));
        refused!(pool.lease::<u8>(4 * MIB), Error::TooLarge { .. });

        let mut all = pool.try_lease::<u8>(chunk.len()).unwrap();
        assert_all(&all, 9);
        assert_eq!(pointer_info(&context, all.as_ptr()).unwrap().kind, MemoryKind::Pinned);
        refused!(pool.lease::<u8>(1), Error::Exhausted { .. });
        all.copy_from_slice(&random(1, chunk.len()));
        let mut on_gpu = zeros(&stream, chunk.len());
        drop(all.upload(&mut on_gpu, &stream).unwrap());
        assert!(
            *pool.download(&on_gpu, &stream).unwrap().wait().unwrap() == random(1, chunk.len())
        );

        let small = Pool::builder()
            .limit(MIB + 5)
            .scrub(true)
            .build_over(vec![9; 4 * MIB], &context)
            .unwrap();
        assert_eq!(small.stats().reserved, MIB);
        assert_all(&small.lease(MIB).unwrap(), 0);
    }

    #[needs(Driver)]
    fn a_region_is_kept_until_the_last_lease_and_copy_have_ended() {
        let (context, (region, alive)) = (context(), Region::new(4 * MIB));
        let (pool, stream) =
            (Pool::builder().build_over(region, &context).unwrap(), context.new_stream().unwrap());
        let (mut on_gpu, last) = (zeros(&stream, MIB), filled(&pool, 1, MIB));
        let gate = Gate::shut(&stream);
        drop((filled(&pool, 7, MIB).upload(&mut on_gpu, &stream).unwrap(), pool));
        assert_eq!(alive.strong_count(), 1);
        gate.holds_back(|| drop(last));
        assert_eq!(alive.strong_count(), 0);
        assert_all(&read(&stream, &on_gpu), 7);
    }

    #[needs(Driver)]
    fn a_refused_region_comes_back_unchanged() {
        let context = context();
        let build = |region| Pool::builder().scrub(true).build_over(region, &context);
        for len in [0, 1, 4 * KIB - 1] {
            let mut error = refused!(build(Region::new(len).0), Error::Invalid { .. });
            assert_says(&error, &["whole page"]);
            assert_eq!(error.take_buffer::<Region>().unwrap().len(), len);
        }
        let (mut region, _) = Region::new(MIB);
        // SAFETY: the bytes outlive the guard, and the refused call does not change them.
        let first = unsafe {
            Registered::from_slice(&context, &mut region[8 * KIB..], RegisterFlags::empty())
        }
        .unwrap();
        let region: Region = refused!(build(region), Error::Overlap { .. }).take_buffer().unwrap();
        drop(first);
        assert_all(&region, 9);
        build(region).unwrap();
    }

    #[needs(Driver)]
    fn every_kind_of_pool_reports_each_chunk_as_it_comes_and_goes() {
        let context = context();
        for source in
            [None, Some(Source::AllocHost), Some(Source::HugePages), Some(Source::Expandable)]
        {
            let mirror = Mirror::default();
            let builder =
                Pool::builder().limit(32 * MIB).reserve(2 * MIB).on_chunk(mirror.callback());
            let pool = match source {
                Some(source) => builder.source(source).build(&context).unwrap(),
                None => builder.build_unpinned().unwrap(),
            };
            // The last size needs a trade.
            for len in [1, 5 * MIB, 9 * MIB, 32 * MIB] {
                let lease = pool.lease::<u8>(len).unwrap();
                assert_eq!(mirror.chunks(), pool.chunks());
                assert!(mirror.chunks().iter().any(|chunk| chunk.contains(&lease.as_ptr().addr())));
            }
            pool.trim().unwrap();
            assert_eq!(mirror.chunks(), []);
            let last = block_on(pool.lease_async::<u8>(MIB)).unwrap();
            drop(pool);
            assert_ne!(mirror.chunks(), []);
            drop(last);
            assert_eq!((mirror.chunks(), Arc::strong_count(&mirror.0)), (vec![], 1));
        }

        let (mirror, stream) = (Mirror::default(), context.new_stream().unwrap());
        let device = DevicePool::builder()
            .limit(64 * MIB)
            .on_chunk(mirror.callback())
            .build(&context)
            .unwrap();
        let lease = device.lease::<u8>(40 * MIB, &stream).unwrap();
        assert_eq!(mirror.chunks(), device.chunks());
        assert!(device.chunks()[0].contains(&(lease.device_ptr(&stream).0 as usize)));
        drop((lease, device));
        assert_eq!(mirror.chunks(), []);
    }

    #[needs(Nothing)]
    fn a_callback_that_panics_stops_nothing() {
        let panics = |_| std::panic::resume_unwind(Box::new("no luck"));
        let pool = Pool::builder().limit(8 * MIB).on_chunk(panics).build_unpinned().unwrap();
        for len in [MIB, 8 * MIB] {
            assert_all(&filled(&pool, 1, len), 1);
        }
        assert_eq!(pool.trim().unwrap(), 8 * MIB);
    }
);
