//! Registering the caller's memory, and asking what a pointer is.

use std::io::Write;

use crate::support::*;

const NONE: RegisterFlags = RegisterFlags::empty();

fn kind(pointer: *const u8) -> MemoryKind {
    pointer_info(&context(), pointer).unwrap().kind
}

fn file_of(bytes: &[u8]) -> std::fs::File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file
}

tests!(
    #[needs(Driver)]
    fn a_vec_is_pinned_in_place_copied_and_given_back() {
        let (context, data) = (context(), random(1, MIB + 3));
        let (stream, values) = (context.new_stream().unwrap(), data.clone());
        let (address, mut slice) = (values.as_ptr(), zeros(&stream, data.len()));
        let registered = Registered::new(&context, values, RegisterFlags::PORTABLE).unwrap();
        assert_eq!((kind(address), registered.device_address()), (MemoryKind::Pinned, None));
        let mut registered = registered.upload(&mut slice, &stream).unwrap().wait().unwrap();
        registered.fill(0);
        let values =
            block_on(registered.download(&slice, &stream).unwrap()).unwrap().into_vec().unwrap();
        assert!(values == data && values.as_ptr() == address);
        assert_eq!(kind(address), MemoryKind::Pageable);
        assert_eq!(
            Registered::new(&context, Vec::<u8>::new(), NONE).unwrap().into_vec().unwrap().len(),
            0
        );
    }

    #[needs(Driver)]
    fn a_kernel_writes_registered_memory_at_its_device_address() {
        let context = context();
        let (stream, kernel) =
            (context.new_stream().unwrap(), kernel::scale_add(&context).unwrap());
        let registered =
            Registered::new(&context, vec![1.0_f32; 5000], RegisterFlags::DEVICE_MAP).unwrap();
        let address = registered.device_address().unwrap();
        let work = |loan: Loan<f32>| {
            assert_eq!(loan.device, address);
            double_plus_one(&kernel, &stream, address, address, loan.len);
            Ok(())
        };
        // SAFETY: the kernel is queued on this stream, and stays within the buffer.
        let copy = unsafe { registered.lend(&stream, work) };
        assert_eq!(*copy.unwrap().wait().unwrap(), [3.0; 5000]);
    }

    #[needs(Driver)]
    fn overlaps_are_named_and_the_first_stays_registered() {
        let (context, mut memory) = (context(), vec![0_u8; 64 * KIB]);
        let start = memory.as_mut_ptr();
        // SAFETY: the ranges lie in `memory`, which outlives every registration.
        let register = |from: usize, to: usize| unsafe {
            Registered::from_raw_parts(&context, start.add(from), to - from, NONE)
        };
        let first = register(10_000, 30_000).unwrap();
        for (from, to) in [(10_000, 30_000), (15_000, 16_000), (0, 40_000), (29_999, 30_001)] {
            let error = refused!(register(from, to), Error::Overlap { existing: Some(_), .. });
            assert_says(
                &error,
                &[&format!("{:#x}", start.addr() + 10_000), &format!("{:#x}", start.addr() + to)],
            );
        }
        assert_eq!(kind(first.as_ptr()), MemoryKind::Pinned);
        drop((register(30_000, 30_010).unwrap(), register(9_990, 10_000).unwrap()));
        drop(refused!(first.into_vec(), Error::Invalid { .. }));

        // SAFETY: as above.
        unsafe {
            sys::cuMemHostRegister_v2(start.cast(), 20_000, 0).result().unwrap();
            refused!(register(0, 20_000), Error::Overlap { existing: None, .. });
            sys::cuMemHostUnregister(start.cast()).result().unwrap();
            assert_eq!(
                Registered::from_slice(&context, &mut memory, NONE).unwrap().len(),
                64 * KIB
            );
        }
    }

    #[needs(Driver)]
    fn bad_registrations_are_refused_and_the_vec_comes_back() {
        let (pool, stream) = setup(MIB);
        let (context, mut lease) = (stream.context(), filled(&pool, 1, 4 * KIB));
        for flags in [RegisterFlags::READ_ONLY, RegisterFlags::IO_MEMORY] {
            let mut error =
                refused!(Registered::new(context, vec![5_u8; 9], flags), Error::Invalid { .. });
            assert_eq!(error.take_buffer::<Vec<u8>>().unwrap(), [5; 9]);
        }
        // SAFETY: each is refused.
        unsafe {
            refused!(
                Registered::from_raw_parts(context, std::ptr::null_mut::<u8>(), 1, NONE),
                Error::Invalid { .. }
            );
            refused!(
                Registered::from_raw_parts(
                    context,
                    lease.as_mut_ptr().cast::<u64>(),
                    usize::MAX,
                    NONE
                ),
                Error::Invalid { .. }
            );
            refused!(
                Registered::from_slice(context, &mut lease, NONE),
                Error::Unsupported { .. } | Error::Overlap { .. }
            );
        }
    }

    #[needs(StandIn)]
    fn the_io_flag_reaches_the_driver() {
        // SAFETY: the stand-in refuses it, since nothing there is I/O memory.
        let result =
            unsafe { Registered::from_slice(&context(), &mut [0_u8; 9], RegisterFlags::IO_MEMORY) };
        assert_says(
            &refused!(result, Error::Unsupported { .. }),
            &["cuMemHostRegister", "IO_MEMORY"],
        );
    }

    #[needs(StandIn)]
    fn a_failure_to_get_the_device_address_undoes_the_registration() {
        let (context, pinned) = (context(), sim("host"));
        sim("fail cuMemHostGetDevicePointer_v2 1 0 1");
        let mut error = refused!(
            Registered::new(&context, vec![1_u8; 100], RegisterFlags::DEVICE_MAP),
            Error::Driver { .. }
        );
        assert_eq!(sim("host"), pinned);
        Registered::<u8>::new(&context, error.take_buffer().unwrap(), RegisterFlags::DEVICE_MAP)
            .unwrap();
    }

    #[needs(StandIn)]
    fn memory_that_cannot_be_unregistered_is_never_freed() {
        allow_leaks();
        let registered = Registered::new(&context(), vec![1_u8; 100], NONE).unwrap();
        let address = registered.as_ptr();
        sim("fail cuMemHostUnregister 700 0 3");
        assert_says(&logs(|| drop(registered)), &["WARN", "leaks"]);
        // SAFETY: the memory was leaked. AddressSanitizer would report it if not.
        assert_eq!(unsafe { *address }, 1);
        sim("fail cuMemHostGetDevicePointer_v2 1 0 1");
        let mut error = refused!(
            Registered::new(&context(), vec![1_u8; 100], RegisterFlags::DEVICE_MAP),
            Error::Driver { .. }
        );
        assert!(error.take_buffer::<Vec<u8>>().is_none());
    }

    #[needs(Driver)]
    fn a_forgotten_or_dropped_guard_never_frees_memory_in_use() {
        allow_leaks();
        let context = context();
        let (stream, forgotten) = (
            context.new_stream().unwrap(),
            Registered::new(&context, vec![1_u8; 100], NONE).unwrap(),
        );
        let address = forgotten.as_ptr();
        std::mem::forget(forgotten);
        // SAFETY: the memory was leaked.
        assert_eq!((unsafe { *address }, kind(address)), (1, MemoryKind::Pinned));

        let (registered, mut slice) =
            (Registered::new(&context, vec![2_u8; MIB], NONE).unwrap(), zeros(&stream, MIB));
        let (address, gate) = (registered.as_ptr(), Gate::shut(&stream));
        let copy = registered.upload(&mut slice, &stream).unwrap();
        gate.holds_back(|| drop(copy));
        assert_all(&read(&stream, &slice), 2);
        assert_eq!(kind(address), MemoryKind::Pageable);
    }

    #[needs(Driver)]
    fn read_only_memory_and_a_shared_file_mapping_upload() {
        let (context, data) = (context(), random(2, MIB));
        let stream = context.new_stream().unwrap();
        let mut slice = zeros(&stream, MIB);
        let constant = Registered::read_only(&context, vec![3_u8; MIB], NONE).unwrap();
        assert_eq!(constant.flags(), RegisterFlags::READ_ONLY);
        drop(constant.upload(&mut slice, &stream).unwrap());
        assert_all(&read(&stream, &slice), 3);

        // SAFETY: nothing changes the file, and the mapping, a shared one, outlives the guard.
        unsafe {
            let map = memmap2::Mmap::map(&file_of(&data)).unwrap();
            match Registered::read_only_from_raw_parts(&context, map.as_ptr(), map.len(), NONE) {
                Ok(file) => drop(file.upload(&mut slice, &stream).unwrap()),
                // A real driver may refuse a file's pages. The stand-in has no such excuse.
                Err(error) if !on_stand_in() => return assert_says(&error, &["upload_file"]),
                Err(error) => panic!("{error}"),
            }
        }
        assert!(read(&stream, &slice) == data);
    }

    /// Never run on a GPU: were the check broken, the real driver could hang.
    #[needs(StandIn, Proc)]
    fn a_read_only_private_file_mapping_never_reaches_the_driver() {
        static CONSTANT: [u8; 8192] = [1; 8192];
        // SAFETY: nothing changes the file, and both are refused.
        unsafe {
            let map = memmap2::MmapOptions::new().map_copy_read_only(&file_of(&[1; 8192])).unwrap();
            for start in [map.as_ptr(), CONSTANT.as_ptr()] {
                let result = Registered::read_only_from_raw_parts(&context(), start, 8192, NONE);
                assert_says(&refused!(result, Error::Unsupported { .. }), &["upload_file"]);
            }
        }
        assert_eq!(sim("calls cuMemHostRegister_v2"), 0);
    }

    #[needs(Driver)]
    fn one_call_says_what_a_pointer_is() {
        let (pool, stream) = setup(MIB);
        let context = stream.context();
        let managed =
            Pool::builder().limit(2 * MIB).source(Source::Managed).build(context).unwrap();
        let (pinned, managed, slice) =
            (filled(&pool, 0, 9), filled(&managed, 0, 9), zeros(&stream, 9));
        let on_device = slice.device_ptr(&stream).0 as *const u8;
        for (pointer, kind) in [
            (&raw const pinned[5], MemoryKind::Pinned),
            (managed.as_ptr(), MemoryKind::Managed),
            (on_device, MemoryKind::Device),
        ] {
            let info = pointer_info(context, pointer).unwrap();
            assert_eq!(
                (info.kind, info.device, info.device_address),
                (kind, Some(0), Some(pointer.addr() as u64))
            );
        }
        for pointer in [&raw const *Box::new(0_u8), std::ptr::null()] {
            let info = pointer_info(context, pointer).unwrap();
            assert_eq!(
                (info.kind, info.device, info.device_address),
                (MemoryKind::Pageable, None, None)
            );
        }
    }
);
