fn main() {
    println!("cargo::rustc-cfg=syncrep_loom");
    // Features of the library that have no races for loom to model.
    println!("cargo::rustc-check-cfg=cfg(feature, values(\"prometheus\", \"serde\", \"tokio\"))");
    println!("cargo::rerun-if-changed=build.rs");
}
