"""Each kind of wrong declaration is caught. `HIP_INCLUDE` names the folder with HIP.headers."""

import os
import unittest
from pathlib import Path

from hip_declarations import compare

RIGHT = """
pub type hipStream_t = *mut c_void;
pub type hipEvent_t = *mut c_void;
pub const hipErrorNotReady: u32 = 600;
const COHERENT: u32 = 1 << 30;
(801, c"hipErrorNotSupported"),
#[repr(C)]
pub struct hipMemLocation { pub r#type: c_uint, pub id: c_int }
    hipGetDevice(device: *mut c_int);
    hipEventRecord(event: hipEvent_t, stream: hipStream_t);
    find("hipInit")
"""


class Declarations(unittest.TestCase):
    def problems(self, text: str) -> str:
        exports = {"hipGetDevice", "hipEventRecord", "hipInit"}
        return "\n".join(compare(Path(os.environ["HIP_INCLUDE"]), exports, [text])[0])

    def test_a_wrong_one_is_named(self) -> None:
        self.assertEqual(self.problems(RIGHT), "")
        for right, wrong, named in [
            ("600", "601", "hipErrorNotReady"),
            ("<< 30", "<< 31", "hipHostMallocCoherent"),
            ("801", "802", "hipErrorNotSupported"),
            ("NotReady", "Unready", "hipErrorUnready"),
            ("Event_t = *mut c_void", "Event_t = u32", "hipEvent_t"),
            ("pub r#type: c_uint, pub id: c_int", "pub id: c_int, _rest: u32", "hipMemLocation.id"),
            ("pub id: c_int", "pub id: c_int, _more: u8", "hipMemLocation"),
            ("*mut c_int", "*mut u64", "hipGetDevice.device"),
            ("*mut c_int", "*mut c_int, flags: u32", "hipGetDevice.arguments"),
            ("event: hipEvent_t", "event: hipStream_t", "hipEventRecord.event"),
            ("#[repr(C)]", "", "hipMemLocation cannot be read"),
            ("hipInit", "hipStart", "lacks hipStart"),
        ]:
            self.assertIn(named, self.problems(RIGHT.replace(right, wrong)))


if __name__ == "__main__":
    unittest.main()
