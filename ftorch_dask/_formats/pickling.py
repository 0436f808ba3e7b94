"""cloudpickle, for ``torch.save``, with each pickle's classes its own.

cloudpickle tags a notebook's class, and loading it again overwrites the methods of any class with
that tag. That would freeze the globals of the user's class, and change those of a loaded model.
"""

from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented or not reduced[0].__name__.startswith("_make_skeleton_"):
            return reduced
        make, (*definition, _tag, extra), *rest = reduced
        return make, (*definition, None, extra), *rest
