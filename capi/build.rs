//! Compiles the C shim, and names and lays out the core library.

fn main() {
    println!("cargo::rerun-if-changed=src/ucs/variadic.c");
    cc::Build::new().file("src/ucs/variadic.c").warnings_into_errors(true).compile("shim");

    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,librucx.so.0");
    // Open MPI unloads its UCX components, and the service thread must keep its code.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");

    println!("cargo::rerun-if-changed=layout.ld");
    println!("cargo::rerun-if-env-changed=PLAIN_LAYOUT");
    if std::env::var_os("PLAIN_LAYOUT").is_none() {
        println!("cargo::rustc-cdylib-link-arg=-T{}/layout.ld", env!("CARGO_MANIFEST_DIR"));
    }
}
