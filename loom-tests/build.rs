fn main() {
    println!("cargo::rustc-cfg=syncrep_loom");
    // A feature of the library that has no races to model.
    println!("cargo::rustc-check-cfg=cfg(feature, values(\"serde\"))");
    println!("cargo::rerun-if-changed=build.rs");
}
