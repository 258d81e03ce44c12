fn main() {
    println!("cargo::rustc-cfg=syncrep_loom");
    println!("cargo::rerun-if-changed=build.rs");
}
