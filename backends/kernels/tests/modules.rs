//! The committed modules are what the crate says of them. This needs no driver.

use std::num::NonZeroU32;
use std::ptr::{null, without_provenance, without_provenance_mut};

use anyccl_hal::{DataType, Finish, Keyword, Operator, Reduction};
use anyccl_kernels::{ARGUMENTS, CodeObjects, Launch, POINTER_ARGUMENTS, PTX, SpirvModule, entry};

#[test]
fn the_ptx_has_every_entry_with_its_arguments() {
    let ptx = PTX.to_str().unwrap();
    for &data_type in DataType::ALL {
        let opening = format!(".entry {}(", entry(data_type).to_str().unwrap());
        let (_, rest) = ptx.split_once(&opening).expect(&opening);
        let (parameters, _) = rest.split_once(')').unwrap();
        assert_eq!(parameters.split(',').count(), ARGUMENTS, "{data_type}");
        assert_eq!(parameters.matches(".param .u64").count(), ARGUMENTS, "{data_type}");
    }
}

#[test]
fn each_entry_is_only_in_its_own_spirv_module() {
    for module in [SpirvModule::Common, SpirvModule::F64] {
        assert!(module.bytes().as_ptr().cast::<u32>().is_aligned());
        for &data_type in DataType::ALL {
            let name = entry(data_type).to_bytes_with_nul();
            let is_there = module.bytes().windows(name.len()).any(|window| window == name);
            assert_eq!(is_there, SpirvModule::of(data_type) == module, "{data_type}, {module:?}");
        }
    }
}

#[test]
fn each_amd_chip_gets_the_code_objects_that_it_can_load() {
    // The numbers are `EF_AMDGPU_MACH`, from LLVM's AMDGPUUsage.
    for (arch_name, machine) in [
        ("gfx90a:sramecc+:xnack-", 0x3f),
        ("gfx942:sramecc+:xnack+", 0x4c),
        ("gfx950", 0x4f),
        ("gfx1100", 0x41),
        ("gfx1151", 0x54),
        ("gfx1201", 0x59),
    ] {
        let objects = CodeObjects::for_chip(arch_name).unwrap();
        for (image, name) in
            [(objects.reduce, "reduce_f64.kd"), (objects.executor, "run_kernel_plans.kd")]
        {
            assert!(image.as_ptr().cast::<u64>().is_aligned());
            assert_eq!(image[48], machine, "{arch_name}");
            // Each of the two features is unsupported, or may have any setting.
            assert_eq!(image[49] & 0b1010, 0, "{arch_name}");
            assert!(image.windows(name.len()).any(|window| window == name.as_bytes()));
        }
    }
}

#[test]
fn another_amd_chip_is_refused_by_name() {
    let error = CodeObjects::for_chip("gfx908:sramecc+:xnack-").unwrap_err().to_string();
    assert!(error.starts_with("anyccl has no kernels for gfx908, only for gfx90a, "), "{error}");
}

fn f32_sum(sources: &[usize], destination: usize, count: usize) -> Launch {
    let reduction =
        Reduction { data_type: DataType::F32, operator: Operator::Sum, finish: Finish::Keep };
    let sources: Vec<_> = sources.iter().map(|&address| without_provenance(address)).collect();
    let max_groups = NonZeroU32::new(100).unwrap();
    Launch::new(
        &reduction,
        &sources,
        &[without_provenance_mut(destination)],
        count,
        null(),
        max_groups,
    )
}

// A CPU forgives a misaligned vector, so running the kernels there would not show this.
#[test]
fn vectors_are_used_exactly_where_every_buffer_is_aligned() {
    let shape = |launch: Launch| {
        let [.., head, vectors] = launch.arguments[..POINTER_ARGUMENTS + 5] else { unreachable!() };
        (head, vectors, launch.groups)
    };
    assert_eq!(shape(f32_sum(&[0x1_0000, 0x2_0000], 0x3_0000, 1030)), (0, 257, 2));
    assert_eq!(shape(f32_sum(&[0x1_0004, 0x2_0014], 0x3_0004, 1030)), (3, 256, 1));
    assert_eq!(shape(f32_sum(&[0x1_0000, 0x2_0008], 0x3_0000, 1030)), (1030, 0, 5));
    assert_eq!(shape(f32_sum(&[0x1_0000, 0x2_0000], 0x3_0008, 1030)), (1030, 0, 5));
    assert_eq!(shape(f32_sum(&[0x1_0004], 0x1_0004, 2)), (2, 0, 1));
    assert_eq!(shape(f32_sum(&[0x1_0000], 0x1_0000, 0)), (0, 0, 1));
    assert_eq!(shape(f32_sum(&[0x1_0000], 0x1_0000, 1 << 40)), (0, 1 << 38, 100));
}

#[test]
#[should_panic(expected = "need a table")]
fn a_missing_table_is_refused() {
    f32_sum(&[0x1_0000; 9], 0x2_0000, 1);
}
