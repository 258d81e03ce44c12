fn main() {
    // The switch that a host's models use, for this package alone.
    println!("cargo::rustc-cfg=loom");
    println!("cargo::rustc-cfg=feature=\"loom\"");
    // This exports the few hooks that only our own models need.
    println!("cargo::rustc-cfg=syncrep_loom");
    // The last three have no races for loom to model.
    let features = r#""loom", "prometheus", "serde", "tokio", "transport""#;
    println!("cargo::rustc-check-cfg=cfg(feature, values({features}))");
    println!("cargo::rerun-if-changed=build.rs");
}
