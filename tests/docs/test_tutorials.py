"""Both tutorials, one after the other in one folder, as a reader would follow them."""

import re

from helpers import blocks, summary


def test_the_readmes_other_commands_and_the_engineers_tutorial(shell, workplace):
    for script in blocks("docs/tutorial-engineer.md"):
        shell(script, workplace)
    run = summary(workplace / "runs/site")
    assert (run["verdict"], run["change"]["low"] > 0) == ("adapted", True)
    for program in blocks("docs/tutorial-engineer.md", "python"):
        (workplace / "shown.py").write_text(program)
        shell("python shown.py", workplace)
    assert (
        shell("python examples/adapt_a_module.py", workplace).splitlines()[-1].startswith("adapted")
    )
    for path in sorted((workplace / "sample/photos").iterdir())[40:]:
        path.unlink()  # The README leaves the size at 224 px, which is slow.
    for script in blocks("README.md")[2:]:
        shell(script, workplace / "sample")


def test_the_researchers_tutorial(shell, workplace):
    said = "".join(shell(script, workplace) for script in blocks("docs/tutorial-researcher.md"))
    assert re.search(r"my-method .* sfda-my-method 0\.1\.0", said)
    assert "2 passed" in said
    assert "my-method (picked by EnsV)" in (workplace / "runs/table/table.md").read_text()
