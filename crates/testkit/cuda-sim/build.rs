//! Names the library as the real driver is named, so that once it is loaded, a search for the driver finds it.
//! The file keeps another name, or it would shadow the real one wherever the target folder is on the library path.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libcuda.so");
}
