//! Sets `cfg(asan)` under AddressSanitizer, since `cfg(sanitize)` is unstable in source code.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let sanitizers = std::env::var("CARGO_CFG_SANITIZE").unwrap_or_default();
    if sanitizers.split(',').any(|name| name == "address") {
        println!("cargo::rustc-cfg=asan");
    }
}
