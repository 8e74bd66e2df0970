//! The committed modules are what the crate says of them. This needs no driver.

use std::num::NonZeroU32;
use std::ptr::{null, without_provenance, without_provenance_mut};

use anyccl_hal::{DataType, Finish, Keyword, Operator, Reduction};
use anyccl_kernels::{ARGUMENTS, Launch, POINTER_ARGUMENTS, PTX, SpirvModule, entry};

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
