//! What the simulator poses as, and the faults that it injects.

/// What `HILT_CUDA_SIM` can set.
pub(crate) struct Settings {
    pub(crate) memory_mib: usize,
    pub(crate) driver: usize,
    pub(crate) capability: usize,
    pub(crate) devices: usize,
    pub(crate) multiprocessors: usize,
    /// The version code of the stand-in NCCL. With 0 there is none.
    pub(crate) nccl: usize,
    /// A GPU's launch with one of these numbers faults, or never ends.
    pub(crate) fail_launch: usize,
    pub(crate) hang_launch: usize,
    /// If set, only this GPU has the faults that are injected into launches and graphs.
    pub(crate) faulty_device: Option<usize>,
    pub(crate) run_kernels: usize,
    pub(crate) refuse_graphs: usize,
    pub(crate) refuse_tensor_maps: usize,
    /// What it says that the driver's compiler gave each kernel.
    pub(crate) registers: usize,
    /// Kernels whose names start with one of these fault, never end, or take the process down.
    pub(crate) fail_kernel: Option<String>,
    pub(crate) hang_kernel: Option<String>,
    pub(crate) crash_kernel: Option<String>,
    /// Whether any launch that may start before the last has ended faults.
    pub(crate) fail_early_launch: usize,
}

impl Settings {
    pub(crate) fn is_faulty(&self, gpu: usize) -> bool {
        self.faulty_device.is_none_or(|faulty| faulty == gpu)
    }

    pub(crate) fn read() -> Self {
        let mut settings = Self {
            memory_mib: 16384,
            driver: 13000,
            capability: 80,
            devices: 8,
            multiprocessors: 16,
            nccl: 22800,
            fail_launch: 0,
            hang_launch: 0,
            faulty_device: None,
            run_kernels: 1,
            refuse_graphs: 0,
            refuse_tensor_maps: 0,
            registers: 168,
            fail_kernel: None,
            hang_kernel: None,
            crash_kernel: None,
            fail_early_launch: 0,
        };
        for pair in std::env::var("HILT_CUDA_SIM").unwrap_or_default().split(',').filter(|pair| !pair.is_empty()) {
            let (key, value) = pair.split_once('=').expect("HILT_CUDA_SIM is a list of KEY=VALUE");
            let number = || value.parse().unwrap_or_else(|_| panic!("in HILT_CUDA_SIM, `{key}` takes a number"));
            match key {
                "memory_mib" => settings.memory_mib = number(),
                "driver" => settings.driver = number(),
                "capability" => settings.capability = number(),
                "devices" => settings.devices = number(),
                "multiprocessors" => settings.multiprocessors = number(),
                "fail_launch" => settings.fail_launch = number(),
                "hang_launch" => settings.hang_launch = number(),
                "faulty_device" => settings.faulty_device = Some(number()),
                "nccl" => settings.nccl = number(),
                "run_kernels" => settings.run_kernels = number(),
                "refuse_graphs" => settings.refuse_graphs = number(),
                "refuse_tensor_maps" => settings.refuse_tensor_maps = number(),
                "registers" => settings.registers = number(),
                "fail_early_launch" => settings.fail_early_launch = number(),
                "fail_kernel" => settings.fail_kernel = Some(value.into()),
                "hang_kernel" => settings.hang_kernel = Some(value.into()),
                "crash_kernel" => settings.crash_kernel = Some(value.into()),
                _ => panic!("HILT_CUDA_SIM has no key `{key}`"),
            }
        }
        settings
    }
}
