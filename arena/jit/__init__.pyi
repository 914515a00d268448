from ._bundle import bundle as bundle
from ._bundle import open_bundle as open_bundle
from ._loader import Loader as Loader
from ._loader import NotStoredWarning as NotStoredWarning
from ._loader import default_folder as default_folder
from ._variant import Variant as Variant
from ._variant import ops_library as ops_library
