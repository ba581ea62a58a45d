//! Loading a file that is not in the page cache.

use std::fs::File;

use super::*;

fn cold_file(folder: &Path, model: &Model) -> File {
    fs::write(folder.join("model.safetensors"), file_with(model)).unwrap();
    let file =
        File::options().read(true).write(true).open(folder.join("model.safetensors")).unwrap();
    file.sync_all().unwrap();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    file
}

fn large() -> Model {
    let tensor = |seed| (Dtype::U8, vec![24 * MIB + 5], random(seed, 24 * MIB + 5));
    Model::from([("a".into(), tensor(1)), ("b".into(), tensor(2))])
}

tests!(
    #[needs(Driver, FileSpying)]
    fn a_cold_load_is_right_and_leaves_the_file_cached() {
        let ((pool, stream), model, folder) = (setup(64 * MIB), large(), new_folder());
        let file = cold_file(folder.path(), &model);
        let loaded = Checkpoint::open(&folder).unwrap().load_slices(&pool, &stream, drop).unwrap();
        assert!(model.iter().all(|(name, tensor)| read(&stream, &loaded[name].data) == tensor.2));

        let map = memmap2::MmapOptions::new().map_raw(&file).unwrap();
        let mut pages = vec![1_u8; map.len().div_ceil(4 * KIB)];
        // SAFETY: there is a byte for each page of the mapping, whose pages are at least that large.
        let status =
            unsafe { libc::mincore(map.as_mut_ptr().cast(), map.len(), pages.as_mut_ptr()) };
        assert_eq!((status, pages.iter().filter(|&&page| page & 1 == 0).count()), (0, 0));
    }

    #[needs(Nothing)]
    fn a_cold_file_that_is_cut_short_during_the_load_is_an_error() {
        let folder = new_folder();
        let file = cold_file(folder.path(), &large());
        let cut = |_: &str, len| Ok(file.set_len(MIB as u64).map(|()| vec![0; len])?);
        refused!(
            Checkpoint::open(&folder).unwrap().load_on_host(cut, |_| Ok(())),
            Error::File { .. }
        );
    }
);
