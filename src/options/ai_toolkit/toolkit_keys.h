#pragma once

#include "options/ai_toolkit/toolkit_section.h"

// The keys that ai-toolkit (as of August 2026) knows and that set no option of ours. A key that only tunes a
// feature is harmless where the feature's own switch is fixed.
namespace temper::toolkit {

constexpr OtherKeys kFileKeys{.harmless = "meta"};

constexpr OtherKeys kConfigKeys{.harmless = "device log_dir"};

constexpr OtherKeys kProcessKeys{
    .harmless =
        "device sqlite_db_path performance_log_every logging log_dir torch_profiler first_sample "
        "lorm_extract_mode lorm_extract_mode_param",
    .fixed = "adapter embedding decorator guidance slider do_lorm"};

constexpr OtherKeys kSaveKeys{
    .harmless = "dtype max_step_saves_to_keep save_format push_to_hub hf_repo_id hf_private"};

constexpr OtherKeys kNetworkKeys{.harmless =
                                     "conv conv_alpha lokr_full_rank lokr_factor old_lokr_format lorm "
                                     "split_multistage_loras layer_offloading",
                                 .fixed = "type=lora transformer_only=true dropout all_layers"};

constexpr OtherKeys kNetworkArgumentKeys{
    .fixed =
        "rank_dropout module_dropout full_if_contains parameter_threshold attn_only full_train_in_out "
        "block_dims block_alphas"};

constexpr OtherKeys kModelKeys{
    .harmless =
        "dtype vae_dtype te_dtype vae_device te_device quantize_te qtype_te quantize_kwargs "
        "text_encoder_bits low_vram auto_memory layer_offloading layer_offloading_transformer_percent "
        "layer_offloading_text_encoder_percent split_model_over_gpus "
        "split_model_other_module_param_count_scale compile block_compile compile_mode compile_fullgraph "
        "compile_dynamic cache_size_limit latent_space_version refiner_start_at unet_sample_size "
        "use_text_encoder_1 use_text_encoder_2 ignore_if_contains only_if_contains",
    .fixed =
        "is_v2 is_v3 is_xl is_pixart is_pixart_sigma is_auraflow is_lumina2 is_ssd is_vega is_v_pred "
        "experimental_xl use_flux_cfg attn_masking in_context vae_path unet_path te_name_or_path "
        "refiner_name_or_path lora_path inference_lora_path unconditional_lora_path "
        "accuracy_recovery_adapter model_kwargs model_paths"};

constexpr OtherKeys kTrainKeys{
    .harmless =
        "dtype gradient_checkpointing xformers sdp attention_backend single_item_batching "
        "force_first_sample validation_config max_loss_debug unet_lr text_encoder_lr refiner_lr "
        "embedding_lr adapter_lr train_refiner show_turbo_outputs merge_network_on_save_strength "
        "adapter_assist_type batch_noise_correction_scale signal_amplification_strength "
        "signal_correction_noise_scale negative_prompt max_negative_prompts reg_weight "
        "inverted_mask_prior_multiplier diff_output_preservation_multiplier diff_output_preservation_class "
        "blank_prompt_preservation_multiplier max_cfg_scale cfg_rescale correct_pred_norm_multiplier "
        "t0_velocity_equiv_weight do_fft_velocity_equiv_weight target_norm_std_value next_sample_timesteps "
        "paramiter_swapping_factor latent_feature_loss_weight diffusion_feature_extractor_weight "
        "guidance_loss_target guidance_loss_schedule do_guidance_loss_cfg_zero unconditional_prompt "
        "differential_guidance_scale switch_boundary_every audio_loss_multiplier",
    .fixed =
        "train_unet=true train_text_encoder noise_scheduler=flowmatch content_or_style=balanced "
        "loss_type=mse loss_target=noise linear_timesteps linear_timesteps2 num_train_timesteps=1000 "
        "min_denoising_steps=0 max_denoising_steps=999 start_step train_turbo min_snr_gamma snr_gamma "
        "learnable_snr_gos noise_offset dynamic_noise_offset weight_jitter merge_network_on_save free_u "
        "adapter_assist_name_or_path match_adapter_assist match_adapter_chance noise_multiplier=1 "
        "target_noise_multiplier=1 random_noise_multiplier random_noise_shift img_multiplier=1 "
        "noisy_latent_multiplier=1 latent_multiplier=1 pred_scaler=1 do_signal_correction_noise "
        "do_batch_noise_correction do_signal_amplification adaptive_scaling_factor prompt_dropout_prob "
        "prompt_saturation_chance match_noise_norm short_and_long_captions "
        "short_and_long_captions_encoder_split inverted_mask_prior diff_output_preservation "
        "blank_prompt_preservation standardize_images standardize_latents do_cfg do_random_cfg "
        "correct_pred_norm t0_loss_target do_fft_loss do_prior_divergence target_norm_std "
        "do_paramiter_swapping latent_feature_extractor_path diffusion_feature_extractor_path "
        "optimal_noise_pairing_samples=1 force_consistent_noise blended_blur_noise do_guidance_loss "
        "do_differential_guidance do_blank_stabilization max_loss"};

constexpr OtherKeys kOptimizerKeys{.harmless = "fused foreach is_paged min_8bit_size",
                                   .fixed = "amsgrad maximize"};

constexpr OtherKeys kScheduleKeys{.harmless = "total_iters", .fixed = "factor=1 eta_min"};

constexpr OtherKeys kAverageKeys{.fixed = "use_feedback param_multiplier=1"};

constexpr OtherKeys kDatasetKeys{
    .harmless =
        "cache_tensors_to_disk cache_clip_vision_to_disk load_image_when_caching_latents num_workers "
        "prefetch_factor cache_latents_num_workers fast_image_size debug bucket_tolerance keep_tokens "
        "random_triggers_max mask_min_value invert_mask shuffle_augmentations replay_transforms "
        "guidance_type diff_output_preservation_class num_controls_from_same_folder "
        "control_transparent_color full_size_control_images clip_image_augmentations "
        "clip_image_shuffle_augmentations shrink_video_to_frames fps trim_auto_frame_count_tail do_i2v "
        "do_audio audio_preserve_pitch audio_normalize",
    .fixed =
        "type=image buckets=true scale=1 network_weight=1 loss_multiplier=1 num_frames=1 auto_frame_count "
        "batch_size is_reg prior_reg shuffle_tokens token_dropout_rate random_triggers replacements "
        "use_short_captions random_scale random_crop square_crop poi augments augmentations "
        "standardize_images diff_output_preservation mask_path alpha_mask inpaint_path unconditional_path "
        "controls control_path control_path_1 control_path_2 control_path_3 control_from_same_folder "
        "clip_image_path clip_image_from_same_folder extra_values"};

constexpr OtherKeys kSampleKeys{
    .harmless =
        "format guidance_rescale do_cfg_norm adapter_conditioning_scale refiner_start_at extra_values fps",
    .fixed = "sampler=flowmatch num_frames=1"};

constexpr OtherKeys kSampleItemKeys{.harmless = "do_cfg_norm fps ctrl_idx",
                                    .fixed = "num_frames=1 ctrl_img ctrl_img_1 ctrl_img_2 ctrl_img_3"};

}  // namespace temper::toolkit
