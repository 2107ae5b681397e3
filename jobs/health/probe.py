from jobs.validate.probe import main

if __name__ == "__main__":
    main()
