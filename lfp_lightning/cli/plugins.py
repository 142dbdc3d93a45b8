"""``lfp plugins``: the installed diagnostic plugins."""

import argparse


def main(argv: list[str]) -> int:
    argparse.ArgumentParser(
        prog="lfp plugins", description="List the installed plugins. `lfp fit --plugin NAME` uses one."
    ).parse_args(argv)

    from lfp_lightning.cli.plugin_loading import ENTRY_POINT_GROUP, installed_plugins, load_classes

    entries = installed_plugins()
    if not entries:
        print(f"No plugins are installed. A package offers one in the entry-point group {ENTRY_POINT_GROUP!r}.")
        print("A file needs no installing: lfp fit --preset synthetic --plugin FILE.py")
    for entry in entries:
        package = f" ({entry.dist.name} {entry.dist.version})" if entry.dist else ""
        print(f"{entry.name} = {entry.value}{package}")
        try:
            for plugin in load_classes(entry.name, entry.load):
                print("    " + (plugin.__doc__ or plugin.__name__).strip().partition("\n")[0])
        except ValueError as error:
            print(f"    BROKEN. {error}")
    return 0
