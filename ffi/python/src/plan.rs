//! The chunk language, and MSCCL files.

use anyccl::plan::{self, Chunks, Placement, Postcondition, Rejection};
use anyccl::{Collective, Keyword};
use pyo3::exceptions::PyValueError;
use pyo3::import_exception;
use pyo3::prelude::*;

import_exception!(anyccl._errors, PlanError);

fn rejected(rejection: Rejection) -> PyErr {
    PlanError::new_err(rejection.to_string())
}

/// A rank, a buffer (input, output or scratch), an index and a count.
type Place = (u32, usize, u32, u32);
/// From, to, whether it reduces, the channel, and the line that made it.
type Transfer = (Place, Place, bool, u32, u32);
type Expected = Vec<((u32, u32), Vec<(u32, u32)>)>;

#[derive(FromPyObject)]
enum Goal {
    /// With its chunks and its root.
    Standard(String, u32, u32),
    /// The chunks of input and of output.
    Own(u32, u32, Expected),
}

fn chunks((rank, buffer, index, count): Place) -> Chunks {
    [plan::input, plan::output, plan::scratch][buffer.min(2)](rank, index).span(count)
}

/// A schedule that has been proved right.
#[pyclass(frozen, module = "anyccl._native")]
pub struct Proved(pub plan::Proved);

#[pymethods]
impl Proved {
    /// `heading` is the name, the ranks, whether it is in place, and the line that began it.
    #[staticmethod]
    #[pyo3(name = "_draft")]
    fn draft(
        py: Python<'_>,
        heading: (String, u32, bool, u32),
        goal: Goal,
        sizes: (u64, u64),
        transfers: Vec<Transfer>,
    ) -> PyResult<Self> {
        let (name, ranks, is_in_place, line) = heading;
        let placement = if is_in_place { Placement::InPlace } else { Placement::OutOfPlace };
        let mut draft = match goal {
            Goal::Standard(collective, chunks, root) => {
                let collective = Collective::parse(&collective)
                    .map_err(|it| PyValueError::new_err(it.to_string()))?;
                let mut draft = plan::Draft::new(&name, collective, ranks, chunks, placement);
                draft.root(root);
                draft
            }
            Goal::Own(inputs, outputs, expected) => {
                let mut goal = Postcondition::new(inputs, outputs);
                expected.into_iter().for_each(|(output, inputs)| goal.expect(output, inputs));
                plan::Draft::own(&name, goal, ranks, placement)
            }
        };
        draft.sizes(sizes.0..=sizes.1).written_at(line);
        for (from, to, reduces, channel, line) in transfers {
            let add = if reduces { plan::Draft::reduce } else { plan::Draft::copy };
            add(draft.channel(channel), chunks(from), chunks(to));
            draft.written_at(line);
        }
        py.detach(|| draft.finish()?.prove()).map(Self).map_err(rejected)
    }

    /// Reads an MSCCL file's contents, and proves it.
    #[staticmethod]
    fn from_xml(py: Python<'_>, contents: &[u8]) -> PyResult<Self> {
        py.detach(|| plan::Schedule::from_xml(contents)?.prove()).map(Self).map_err(rejected)
    }

    fn to_xml(&self) -> String {
        self.0.schedule().to_xml()
    }

    #[getter]
    fn name(&self) -> &str {
        self.0.schedule().name()
    }

    #[getter]
    fn steps(&self) -> usize {
        self.0.schedule().steps()
    }

    #[getter]
    fn rounds(&self) -> u32 {
        self.0.rounds()
    }

    /// Whether all ranks get the same bits. If not, it serves floats only when it is forced.
    #[getter]
    fn ranks_fold_alike(&self) -> bool {
        self.0.report().ranks_fold_alike
    }
}
