//! The devices that the driver shows this process.

use std::ffi::c_int;
use std::sync::OnceLock;

use anyccl_hal::{DeviceInfo, Error, Result};
use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::{CUdevice, CUuuid};

use crate::NAME;
use crate::driver::{Driver, unavailable};
use crate::failure::{Outcome, output};

/// What the PTX targets.
const LEAST_CAPABILITY: c_int = 7;

pub struct Catalog {
    pub driver: &'static Driver,
    pub gpus: Vec<Gpu>,
}

pub struct Gpu {
    pub handle: CUdevice,
    pub info: DeviceInfo,
    pub multiprocessors: u32,
    capability: (c_int, c_int),
}

impl Catalog {
    /// Starts the driver, once.
    pub fn get() -> Result<&'static Self> {
        static CATALOG: OnceLock<Result<Catalog>> = OnceLock::new();
        CATALOG.get_or_init(Self::read).as_ref().map_err(Error::clone)
    }

    fn read() -> Result<Self> {
        let driver = Driver::get()?;
        // SAFETY: the driver is started before it is asked.
        let count = output(|count| unsafe {
            driver.cuInit(0)?;
            driver.cuDeviceGetCount(count)
        });
        let gpus = count.and_then(|count| (0..count).map(|nth| Gpu::read(driver, nth)).collect());
        let gpus: Vec<Gpu> = gpus.map_err(unavailable)?;
        // With only old devices, `auto` must go on to another backend.
        if let Some(gpu) = gpus.iter().max_by_key(|gpu| gpu.capability) {
            gpu.check_capability()?;
        }
        Ok(Self { driver, gpus })
    }
}

impl Gpu {
    fn read(driver: &Driver, ordinal: c_int) -> Outcome<Self> {
        let (mut name, mut uuid) = ([0_u8; 256], [0_u8; 16]);
        // SAFETY: each pointer is to as much as the call writes.
        unsafe {
            let handle = output(|handle| driver.cuDeviceGet(handle, ordinal))?;
            let attribute = |which| output(|it| driver.cuDeviceGetAttribute(it, which, handle));
            driver.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, handle)?;
            driver.cuDeviceGetUuid_v2(uuid.as_mut_ptr().cast::<CUuuid>(), handle)?;
            let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
            let memory = output(|bytes| driver.cuDeviceTotalMem_v2(bytes, handle))? as u64;
            let info = DeviceInfo::new(
                NAME,
                ordinal as usize,
                String::from_utf8_lossy(name),
                uuid,
                memory,
            );
            let multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32;
            let capability = (
                attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            );
            Ok(Self { handle, info, multiprocessors, capability })
        }
    }

    pub fn check_capability(&self) -> Result<()> {
        let (DeviceInfo { name, .. }, (major, minor)) = (&self.info, self.capability);
        if major < LEAST_CAPABILITY {
            return Err(Error::Unavailable(format!(
                "{name} is too old: it has compute capability {major}.{minor}, \
                 and {LEAST_CAPABILITY}.0 is needed"
            )));
        }
        Ok(())
    }
}
