//! Checking a device before it is trusted with a model.

mod models;

use std::num::NonZeroUsize;

use hilt_kernels::{Cpu, Device, DeviceError, Dtype, Isa, Quantization, check};

use self::models::check_random_models;
use crate::{EngineConfig, StartError};

/// The fastest of `candidates` whose kernels agree with the reference on this processor.
pub fn select_cpu(candidates: &[Isa], threads: NonZeroUsize, config: &EngineConfig) -> Result<Cpu, StartError> {
    let check = |cpu: &mut Cpu| {
        check::quick(cpu, config.kv_dtype)?;
        // The largest row count exercises the matrix unit, if the CPU has one.
        let mut findings = check::encoded(cpu, [40, 64], &[1, 5, 13])?;
        findings.extend(check::optional(cpu, config.kv_dtype, 18)?);
        findings.extend(check::mixers(cpu, config.kv_dtype)?);
        findings.extend(check::encoders(cpu)?);
        if config.lora.is_some() {
            findings.extend(check::mixed_adapters(cpu)?);
        }
        if config.vision.is_some() {
            findings.extend(check::vision(cpu, config.kv_dtype, 18)?);
        }
        if config.quantization != Quantization::None {
            findings.extend(check::quantized(cpu, 70, 64)?);
        }
        if let Some(integers) = config.kv_integers.or(cpu.isa().fastest_kv()) {
            findings.extend(check::integer_kv(cpu, integers)?);
        }
        findings.iter().try_for_each(check::Finding::check)
    };
    for &isa in candidates {
        let mut cpu = Cpu::new(isa, threads)?;
        match check(&mut cpu) {
            Ok(()) => return Ok(cpu),
            Err(check::CheckError::Device(error)) => return Err(error.into()),
            Err(mismatch) => {
                tracing::warn!("the {} kernels failed their check and are not used: {mismatch}", isa.name())
            }
        }
    }
    Err(DeviceError::Fault("no CPU kernels passed their check against the reference".into()).into())
}

/// The device's name, and how far its operations and whole models with random weights are from the reference.
pub fn check_device<D: Device>(device: &mut D, kv_dtype: Dtype) -> Result<(String, Vec<check::Finding>), StartError> {
    check::plumbing(device, kv_dtype).map_err(|fault| DeviceError::Fault(fault.to_string()))?;
    let findings = [check::survey(device, kv_dtype)?, check_random_models(device, kv_dtype)?].concat();
    Ok((device.describe(), findings))
}
