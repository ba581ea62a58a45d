//! Where a test finds the stand-in, which cargo builds beside it.

use std::{env, fs, path::PathBuf};

/// Once this is loaded, the process finds it by the driver's name.
pub fn path() -> PathBuf {
    let built =
        env::current_exe().unwrap().with_file_name(libloading::library_filename("sim_cuda"));
    if !cfg!(windows) {
        return built;
    }
    // Windows goes by the file's name. Beside the tests, that would hide a real driver.
    let version = built.metadata().unwrap().modified().unwrap();
    let version = version.duration_since(std::time::UNIX_EPOCH).unwrap().as_millis();
    let named = built.with_file_name(format!("stand-in-{version}")).join("nvcuda.dll");
    if !named.exists() {
        fs::create_dir_all(named.parent().unwrap()).unwrap();
        let copy =
            tempfile::NamedTempFile::new_in(named.parent().unwrap()).unwrap().into_temp_path();
        fs::copy(&built, &copy).unwrap();
        // Another test may have been quicker.
        _ = copy.persist_noclobber(&named);
    }
    named
}
