from app_supervisor.cli import main

main()
