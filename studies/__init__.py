"""Reports, Hessians, sweeps and scaling studies."""
