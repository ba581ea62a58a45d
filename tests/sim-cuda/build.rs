//! With this soname, a process that has loaded the stand-in by its path finds it as `libcuda.so`.
//! It refers to its own symbols directly, so that a test can rename one to play an old driver.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so,-Bsymbolic");
    }
}
