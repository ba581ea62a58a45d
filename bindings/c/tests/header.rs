//! The header is what cbindgen makes of today's source. `UPDATE_HEADER=1` writes it again.

use std::{env, fs};

#[test]
fn the_header_is_current() {
    let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src("src/lib.rs").generate();
    let mut header = Vec::new();
    bindings.unwrap().write(&mut header);
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write("include/pinpool.h", &header).unwrap();
    }
    assert!(
        fs::read("include/pinpool.h").unwrap() == header,
        "run this again with UPDATE_HEADER=1"
    );
}
