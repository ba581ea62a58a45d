//! Sets `cfg(asan)` under AddressSanitizer, since `cfg(sanitize)` is unstable in source code.

fn main() {
    // Without any such line, a change to any file would run this again.
    println!("cargo::rerun-if-env-changed=CARGO_CFG_SANITIZE");
    let sanitizers = std::env::var("CARGO_CFG_SANITIZE").unwrap_or_default();
    if sanitizers.split(',').any(|name| name == "address") {
        println!("cargo::rustc-cfg=asan");
    }
}
