//! Whether the machine has an NVIDIA GPU, even one that this build or the installed driver cannot use.

use std::fs;
use std::path::Path;

const NVIDIA_VENDOR: &str = "0x10de";
/// The PCI class of display controllers, which cards for data centres have too.
const DISPLAY_CLASS: &str = "0x03";
/// WSL shows no card on its PCI bus, but mounts this if Windows has NVIDIA's driver.
const WSL_DRIVER: &str = "usr/lib/wsl/lib/libcuda.so.1";

/// `root` is the root of the file system.
pub(super) fn has_nvidia_gpu(root: &Path) -> bool {
    #[cfg(feature = "cuda")]
    if hilt_executor::kernels::Cuda::is_present() {
        return true;
    }
    is_on_pci_bus(root) || has_device_file(root) || root.join(WSL_DRIVER).exists()
}

/// Looks for the GPU on the PCI bus. This needs no driver, and also finds a GPU that was not passed to the container.
fn is_on_pci_bus(root: &Path) -> bool {
    entries(&root.join("sys/bus/pci/devices")).any(|device| {
        let has = |file, start| fs::read_to_string(device.path().join(file)).is_ok_and(|text| text.starts_with(start));
        has("vendor", NVIDIA_VENDOR) && has("class", DISPLAY_CLASS)
    })
}

/// Looks for a device file such as `/dev/nvidia3`, which a sandbox may pass through even though it hides the PCI bus.
fn has_device_file(root: &Path) -> bool {
    entries(&root.join("dev")).any(|file| {
        let name = file.file_name();
        let number = name.to_str().and_then(|name| name.strip_prefix("nvidia"));
        number.is_some_and(|number| number.parse::<u32>().is_ok())
    })
}

/// Lists a folder's entries. An unreadable folder counts as empty.
fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}
