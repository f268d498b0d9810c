from sphinx.pycode import ModuleAnalyzer

project = "trio-durable"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
html_title = project
exclude_patterns = ["_build"]
default_role = "py:obj"
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "signature"
python_maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"

# The decorators' overloads are for type checkers, and hide the options. Show the real signatures.
for module in ["trio_durable._api.decorator", "trio_durable.sql._decorator"]:
    analyzer = ModuleAnalyzer.for_module(module)
    analyzer.analyze()
    analyzer.overloads.clear()
