import argparse


def configure(parser: argparse.ArgumentParser) -> None: ...


def translate(arguments: argparse.Namespace) -> None: ...
