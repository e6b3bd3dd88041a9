name: A report from your GPU
description: Temper is slow, wrong or fine on your hardware. Reports from Macs and AMD GPUs are the most wanted.
body:
  - type: textarea
    id: doctor
    attributes:
      label: What `temper doctor` prints
      description: >-
        Close other programs that use the GPU, plug a laptop in, and paste all of the output. It names your system
        and GPU, and times each main kernel beside its limit. If it finds no GPU, paste `temper devices` too.
      render: text
    validations:
      required: true
  - type: textarea
    id: problem
    attributes:
      label: What you ran, and what happened
      description: The command, the model, and the error or the speed. Leave this empty if all is well.
  - type: input
    id: peer
    attributes:
      label: Another program's speed on the same machine and model
      placeholder: The program, its command and its tokens a second
