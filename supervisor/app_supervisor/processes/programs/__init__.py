"""Any program, run in an app's environment: commands, jobs, health checks and `before_deploy`."""
