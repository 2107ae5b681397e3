from jobs.validate.compute import main

if __name__ == "__main__":
    main()
