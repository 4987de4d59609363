"""The command lines of other servers, which `llamasrv serve` takes too."""
