//! Leases as buffers: traits, casts, boxes, raw pointers, sharing, and other crates' types.

use std::borrow::{Borrow, BorrowMut};

use half::{bf16, f16};
use ndarray::{Array, array, s};

use crate::support::*;

#[derive(Clone, Copy)]
#[repr(C, align(65536))]
struct Huge([u8; 65536]);
// SAFETY: it is bytes, with no padding.
unsafe impl bytemuck::Zeroable for Huge {}
// SAFETY: as above.
unsafe impl Pod for Huge {}

tests!(
    #[needs(Nothing)]
    fn a_lease_has_the_traits_of_a_buffer() {
        fn shareable<T: Send + Sync + Unpin + 'static>() {}
        shareable::<(
            Pool,
            Lease<f32>,
            InFlight<Lease<f32>>,
            Error,
            DevicePool,
            DeviceLease<f32>,
            SharedLease<f32>,
        )>();
        shareable::<(Registered<f32>, LeaseBox<f32>, PendingSlice<f32>)>();

        let mut lease = unpinned(MIB).lease_from_slice(&[1_u16, 2, 3]).unwrap();
        lease.as_mut()[0] = 4;
        BorrowMut::<[u16]>::borrow_mut(&mut lease)[1] = 5;
        for value in &mut lease {
            *value += 1;
        }
        assert_eq!(
            (lease.as_ref(), Borrow::<[u16]>::borrow(&lease)),
            (&[5, 6, 4][..], &[5, 6, 4][..])
        );
        assert_eq!((&lease).into_iter().sum::<u16>(), 15);
        assert_eq!(format!("{lease:?}"), format!("Lease {{ ptr: {:p}, len: 3 }}", lease.as_ptr()));
    }

    #[needs(Nothing)]
    fn pools_and_buffers_may_cross_a_caught_panic() {
        use std::panic::{self, RefUnwindSafe, UnwindSafe};
        fn unwind_safe<T: UnwindSafe + RefUnwindSafe>() {}
        unwind_safe::<(
            Pool,
            Lease<f32>,
            LeaseBox<f32>,
            SharedLease<f32>,
            Registered<f32>,
            Registered<f32, ReadOnly>,
        )>();
        unwind_safe::<(
            InFlight<Lease<f32>>,
            DevicePool,
            DeviceLease<f32>,
            DeviceView<f32>,
            DeviceViewMut<f32>,
            PendingSlice<f32>,
        )>();

        let pool = unpinned(MIB);
        let panicked = panic::catch_unwind(|| {
            let _all = filled(&pool, 1, MIB);
            panic::resume_unwind(Box::new(()));
        });
        assert!(panicked.is_err());
        assert_eq!(pool.try_lease::<u8>(MIB).unwrap().len(), MIB);
    }

    #[needs(Driver)]
    fn cudarcs_own_copies_of_every_buffer_end_before_they_return() {
        use cudarc::driver::HostSlice;
        let (pool, stream) = setup(MIB);
        let (context, flags, mut slice) =
            (stream.context(), RegisterFlags::empty(), zeros(&stream, 1));
        let mut upload = |buffer: &(dyn Fn(&mut CudaSlice<u8>) + Sync), byte| {
            Gate::shut(&stream).holds_back(|| buffer(&mut slice));
            assert_eq!(read(&stream, &slice), [byte]);
        };
        let (shared, read_only) = (
            filled(&pool, 1, 1).into_shared(),
            Registered::read_only(context, vec![2_u8], flags).unwrap(),
        );
        upload(&|slice| stream.memcpy_htod(&shared, slice).unwrap(), 1);
        upload(&|slice| stream.memcpy_htod(&read_only, slice).unwrap(), 2);
        drop(read_only);
        let (mut boxed, mut registered) =
            (pool.lease_box(3_u8).unwrap(), Registered::new(context, vec![4_u8], flags).unwrap());
        upload(&|slice| stream.memcpy_htod(&boxed, slice).unwrap(), 3);
        upload(&|slice| stream.memcpy_htod(&registered, slice).unwrap(), 4);

        let slice = on_device(&stream, &[5_u8]);
        Gate::shut(&stream).holds_back(|| stream.memcpy_dtoh(&slice, &mut boxed).unwrap());
        Gate::shut(&stream).holds_back(|| stream.memcpy_dtoh(&slice, &mut registered).unwrap());
        assert_eq!((*boxed, registered[0]), (5, 5));

        // The trait counts one value, and must not hide the length of an array in the box.
        let array = pool.lease_box([0_u8; 3]).unwrap();
        assert_eq!((HostSlice::len(&array), array.len()), (1, 3));
        assert!(pool.lease_box([0_u8; 0]).unwrap().is_empty());
    }

    #[needs(Driver)]
    fn a_truncated_lease_copies_only_what_is_left() {
        let (pool, stream) = setup(MIB);
        let (mut lease, mut slice) = (filled(&pool, 1, 1000), zeros(&stream, 3));
        lease.truncate(2);
        lease.truncate(500);
        drop(lease.upload(&mut slice, &stream).unwrap());
        assert_eq!(read(&stream, &slice), [1, 1, 0]);
        assert_eq!((pool.stats().free, pool.stats().rounding), (MIB, 0));
    }

    #[needs(Nothing)]
    fn a_cast_keeps_the_bytes_or_gives_the_lease_back() {
        let pool = unpinned(MIB);
        assert_eq!(
            *pool.lease_from_slice(&[1.0_f32]).unwrap().cast::<u32>().unwrap(),
            [0x3F80_0000]
        );
        assert_eq!(filled(&pool, 0, 8).cast::<u16>().unwrap().len(), 4);
        let mut error = refused!(filled(&pool, 3, 7).cast::<u16>(), Error::Invalid { .. });
        assert_says(&error, &["7 bytes", "u16"]);
        assert_eq!(*error.take_buffer::<Lease<u8>>().unwrap(), [3; 7]);
        assert!(
            pool.lease::<()>(9)
                .unwrap()
                .cast::<Huge>()
                .is_ok_and(|l| l.is_empty() && l.as_ptr().is_aligned())
        );
    }

    #[needs(Driver)]
    fn types_aligned_beyond_a_page_are_aligned() {
        let (pool, stream) = setup(4 * MIB);
        let device = device_pool(stream.context(), 4 * MIB);
        let mut held = Vec::new();
        for byte in 0..8 {
            let (spacer, mut huge) = (filled(&pool, byte, 4 * KIB), pool.lease::<Huge>(1).unwrap());
            assert!(huge.as_ptr().is_aligned());
            huge[0].0.fill(byte);
            let on_device = device.lease::<Huge>(1, &stream).unwrap();
            assert_eq!(on_device.read_on(&stream).unwrap().address() % 65536, 0);
            held.push((spacer, huge, on_device, byte));
        }
        for (spacer, huge, _, byte) in held {
            assert_all(&[&spacer[..], &huge[0].0].concat(), byte);
        }
    }

    #[needs(Driver)]
    fn a_box_holds_one_value_and_copies_like_a_lease() {
        let (pool, stream) = setup(MIB);
        let (mut slice, mut value) =
            (on_device(&stream, &[0.0_f32, 9.0]), pool.lease_box(1.5_f32).unwrap());
        *value += 1.0;
        assert_eq!(format!("{value:?}"), "LeaseBox(2.5)");
        drop(value.upload(&mut slice, &stream).unwrap());
        let back = pool.lease_box_uninit::<f32>().unwrap().download(&slice, &stream).unwrap();
        assert_eq!(*back.wait().unwrap(), 2.5);
        assert_eq!(pool.download_value(&slice.slice(1..), &stream).unwrap(), 9.0);
        refused!(pool.download_value(&slice.slice(2..), &stream), Error::TooShort { .. });
        assert_eq!((pool.stats().leased, pool.stats().in_flight), (0, 0));
    }

    #[needs(Nothing)]
    fn a_raw_pointer_finds_its_lease_by_itself() {
        let pool = unpinned(MIB);
        let pointer = pool.lease_from_slice(&[1_u32, 2]).unwrap().into_raw();
        assert_eq!(pool.stats().leased, 64);
        // SAFETY: each pointer is from `into_raw` and unused, or is refused.
        unsafe {
            refused!(
                Lease::from_raw(std::ptr::null_mut::<u8>()),
                Error::UnknownPointer { address: 0, .. }
            );
            refused!(Lease::from_raw(&mut 0_u8), Error::UnknownPointer { .. });
            refused!(Lease::from_raw(pointer.add(1)), Error::UnknownPointer { .. });
            refused!(LeaseBox::from_raw(pointer.cast::<[u32; 3]>()), Error::TooShort { .. });
            assert_eq!(*Lease::from_raw(pointer.cast::<u8>()).unwrap(), [1, 0, 0, 0, 2, 0, 0, 0]);
            refused!(Lease::from_raw(pointer), Error::UnknownPointer { .. });

            assert!(
                Lease::from_raw(pool.lease::<f64>(0).unwrap().into_raw().cast::<u8>())
                    .unwrap()
                    .is_empty()
            );
            assert_eq!(
                *LeaseBox::from_raw(pool.lease_box([(); 2]).unwrap().into_raw()).unwrap(),
                [(); 2]
            );
            let boxed = pool.lease_box(7_u64).unwrap().into_raw();
            assert_eq!(pool.stats().leased, 64);
            drop(pool);
            assert_eq!(*LeaseBox::from_raw(boxed).unwrap(), 7);
        }
    }

    #[needs(Driver)]
    fn a_shared_block_goes_back_after_its_last_holder_and_last_copy() {
        let (pool, first) = setup(MIB);
        let streams = [another(&first), another(&first), first];
        let mut slices = streams.each_ref().map(|stream| zeros(stream, MIB));
        let shared = filled(&pool, 6, MIB).into_shared();
        let mut gates: Vec<_> = streams.iter().map(Gate::shut).collect();
        for (slice, stream) in slices.iter_mut().zip(&streams) {
            drop(shared.clone().upload(slice, stream).unwrap());
        }
        assert_all(&shared, 6);
        drop(shared);
        for index in [1, 2, 0] {
            refused!(pool.try_lease::<u8>(1), Error::Exhausted { .. });
            gates.remove(index.min(gates.len() - 1)).open();
            assert_all(&read(&streams[index], &slices[index]), 6);
        }
        assert_eq!(pool.try_lease::<u8>(MIB).unwrap().len(), MIB);
    }

    #[needs(StandIn)]
    fn a_shared_lease_that_is_uploaded_for_ever_stays_small() {
        let (pool, stream) = setup(MIB);
        let (shared, mut slice, objects) =
            (filled(&pool, 6, 100).into_shared(), zeros(&stream, 100), sim("objects"));
        for _ in 0..300 {
            drop(shared.clone().upload(&mut slice, &stream).unwrap());
            stream.synchronize().unwrap();
        }
        assert!(sim("objects") < objects + 40);
    }

    #[needs(Driver)]
    fn arrays_of_any_layout_arrive_in_logical_order() {
        let (pool, stream) = setup(MIB);
        let (device, grid) = (
            device_pool(stream.context(), MIB),
            Array::from_iter(0..12_i32).into_shape_with_order((3, 4)).unwrap(),
        );
        for view in [grid.view(), grid.t(), grid.slice(s![..;-1, ..;2]), grid.slice(s![..0, ..])] {
            let expected: Vec<_> = view.iter().copied().collect();
            assert_eq!(*pool.lease_from_array(view).unwrap(), expected);
            assert_eq!(
                device.lease_from_array(view, &stream).unwrap().to_vec(&stream).unwrap(),
                expected
            );
        }
        let mut lease = pool.lease_from_array(&array![[1, 2], [3, 4]]).unwrap();
        lease.as_array_mut((2, 2)).unwrap()[[1, 0]] = 9;
        assert_eq!(lease.as_array([1, 4]).unwrap(), array![[1, 2, 9, 4]]);
        refused!(lease.as_array((3, 1)), Error::Invalid { .. });
        refused!(lease.as_array((usize::MAX, 2)), Error::Invalid { .. });
    }

    #[needs(Driver)]
    fn half_precision_floats_are_elements() {
        let (pool, stream) = setup(MIB);
        let (device, values) =
            (device_pool(stream.context(), MIB), [1.5, -0.25].map(bf16::from_f32));
        let uploaded = device.upload(pool.lease_from_slice(&values).unwrap(), &stream).unwrap();
        assert_eq!(uploaded.to_vec(&stream).unwrap(), values);
        assert_eq!(pool.download_value(&on_device(&stream, &[f16::PI]), &stream).unwrap(), f16::PI);
    }
);
